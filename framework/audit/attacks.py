"""Inversion attacks that recover tokens from hidden states and gradients, using only the public model and text."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from framework.audit.link_simulator import LinkSimulator
from framework.audit.texts import concatenated
from framework.data.samples import IGNORED
from framework.data.store.packing import Packed
from framework.model.spec.architecture import EMBEDDING, HEAD

_RIDGE = 1e-3
"""The ridge penalty, as a fraction of the mean variance of the features."""
_ROWS_AT_ONCE = 512
_GRADIENT_STRIDE = 4
"""Only every Nth practice microbatch trains the gradient probe, because it needs a pass through the whole model."""


@dataclass(frozen=True)
class TextProbe:
    """A linear map from the first cut to the embeddings, which reads the text."""

    weights: Tensor
    embeddings: Tensor
    """Centered, and of unit length."""

    @classmethod
    def fitted(cls, simulator: LinkSimulator, practice: Sequence[Packed], features: Sequence[Tensor]) -> "TextProbe":
        """Fits the probe. `features` are the hidden states of `practice` at the first cut."""
        embedding = simulator.weight(EMBEDDING)
        tokens, _ = map(torch.from_numpy, concatenated(practice))
        centered = F.normalize(embedding - embedding.mean(dim=0))
        return cls(_fit_ridge(torch.cat(list(features)), centered[tokens]), centered)

    def guess(self, hidden: Tensor) -> Tensor:
        return _nearest(_predict(self.weights, hidden), self.embeddings)


def attack(
    simulator: LinkSimulator, data: Sequence[Packed], practice: Sequence[Packed], first: int, last: int
) -> dict[str, np.ndarray]:
    """Runs every attack on `data`, for an edge of `first` and `last` layers. The probes are fitted on `practice`.

    Returns each attack's guessed token ids, at every position:
    - `probe`: the input token, by a learned linear map from the first cut.
    - `lookup`: the input token, as the embedding that is nearest to the first cut.
    - `prediction`: the next token, by the public last layers from the cloud's output.
    - `gradient`: the next token, from the gradient at the last cut.
    """
    received = simulator.first_cut(data, first)
    features = simulator.first_cut(practice, first)
    probe = TextProbe.fitted(simulator, practice, features).guess(torch.cat(received))
    lookup = _nearest(torch.cat(received), F.normalize(simulator.weight(EMBEDDING)))

    # The gradient of a position's loss points from its token's row of the head towards the row that was expected.
    practice = practice[::_GRADIENT_STRIDE]
    head = simulator.weight(HEAD)
    known = simulator.last_cut(practice, features[::_GRADIENT_STRIDE], first, last)
    seen = simulator.last_cut(data, received, first, last)
    _, targets = map(torch.from_numpy, concatenated(practice))
    supervised = targets != IGNORED
    errors = F.normalize(head[targets[supervised]] - known.expectations[supervised])
    directions = _predict(_fit_ridge(known.gradients[supervised], errors), seen.gradients)
    gradient = _nearest_from(seen.expectations, directions, head)
    guesses = {"probe": probe, "lookup": lookup, "prediction": seen.guesses, "gradient": gradient}
    return {name: guess.cpu().numpy() for name, guess in guesses.items()}


def _fit_ridge(rows: Tensor, targets: Tensor) -> Tensor:
    features = _features(rows)
    gram = features.T @ features
    gram.diagonal().add_(_RIDGE * gram.diagonal()[:-1].mean())
    return torch.linalg.solve(gram, features.T @ targets.double())


def _predict(weights: Tensor, rows: Tensor) -> Tensor:
    return (_features(rows) @ weights).float()


def _features(rows: Tensor) -> Tensor:
    """Normalizes the rows, since their norms differ by thousands, and adds a constant."""
    return F.pad(F.normalize(rows.double(), eps=1e-30), (0, 1), value=1.0)


def _nearest(directions: Tensor, unit_rows: Tensor) -> Tensor:
    return torch.cat([(chunk @ unit_rows.T).argmax(dim=1) for chunk in directions.split(_ROWS_AT_ONCE)])


def _nearest_from(origins: Tensor, directions: Tensor, rows: Tensor) -> Tensor:
    """Returns the index of the row that lies most nearly in each direction, as seen from its origin."""
    found = []
    for origin, direction in zip(origins.split(_ROWS_AT_ONCE), directions.split(_ROWS_AT_ONCE), strict=True):
        along = direction @ rows.T - (direction * origin).sum(dim=1, keepdim=True)
        found.append((along / torch.cdist(origin, rows).clamp_min_(1e-6)).argmax(dim=1))
    return torch.cat(found)
