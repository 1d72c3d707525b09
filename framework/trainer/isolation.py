"""Finds a user's layer through which the samples of a pack see each other."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from framework.data.samples import Sample, SampleGroup
from framework.errors import UserError
from framework.model.spec.architecture import Architecture
from framework.model.spec.validation import KEY

_FP32_TOLERANCE = 1e-5
"""Dense layers give the very same numbers. Experts round differently when other tokens join theirs."""
_LOW_PRECISION_TOLERANCE = 2e-3


def check_isolation(
    log_probs: Callable[[Sequence[Sample]], list[np.ndarray]], model: Architecture, ranks: Sequence[Mapping[str, Any]]
) -> None:
    """Scores one sample between several pairs of neighbors, which must make no difference to it."""
    generator = np.random.default_rng(0)

    def random_sample(length: int) -> Sample:
        return Sample(generator.integers(model.vocab_size, size=length), np.arange(length) > 0)

    own = random_sample(3)
    scores = [log_probs([SampleGroup.of([random_sample(7), own, random_sample(7)])])[1].sum() for _ in range(3)]
    tolerance = _FP32_TOLERANCE if all(rank["precision"] == "fp32" for rank in ranks) else _LOW_PRECISION_TOLERANCE
    if np.ptp(scores) > tolerance * abs(scores[0]):
        raise UserError(
            f"{KEY}.layer_spec={model.layer_spec} lets the samples of a microbatch see each other: a sample's "
            f"log-probability is {min(scores):.6g} or {max(scores):.6g}, depending on its neighbors. They lie end to "
            "end, and an attention finds their lengths in packed_seq_params.bounds.lengths."
        )
