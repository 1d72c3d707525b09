"""Finds a user's layer through which the samples of a pack see each other."""

import numpy as np

from framework.data.samples import IGNORED
from framework.data.store.batches import Packed
from framework.errors import UserError
from framework.model.spec.architecture import Architecture
from framework.model.spec.validation import KEY
from framework.trainer.engine import Engine

_LENGTHS = [7, 3, 7]
_TOLERANCES = {"fp32": 1e-5, "other": 2e-3}
"""Dense layers give the very same numbers. Experts round otherwise when other tokens join theirs."""


def check_isolation(engine: Engine, model: Architecture, replicas: int) -> None:
    """Scores one sample between several pairs of neighbors, which must make no difference to it."""
    generator = np.random.default_rng(0)
    own, scores = generator.integers(model.vocab_size, size=_LENGTHS[1]), []
    for _ in range(3):
        before, after = generator.integers(model.vocab_size, size=(2, _LENGTHS[0]))
        tokens = np.concatenate([before, own, after])
        targets = np.concatenate([[*sample[1:], IGNORED] for sample in (before, own, after)])
        packed = Packed([_LENGTHS] * replicas, np.tile(tokens, replicas), np.tile(targets, replicas))
        scores.append(dict(engine.log_probs(packed))[0][1])
    is_exact = all(rank["precision"] == "fp32" for rank in engine.ranks)
    if np.ptp(scores) > _TOLERANCES["fp32" if is_exact else "other"] * abs(scores[0]):
        raise UserError(
            f"{KEY}.layer_spec={model.layer_spec} lets the samples of a microbatch see each other: a sample's "
            f"log-probability is {min(scores):.6g} or {max(scores):.6g}, depending on its neighbors. They lie end to "
            "end, and an attention finds their lengths in packed_seq_params.bounds.lengths."
        )
