"""Simple ways to get tokens back. They know the public model and some unrelated text, and nothing of the data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from framework.audit.crossings import Crossings
from framework.data.batches import IGNORED, Packed
from framework.model.spec.architecture import EMBEDDING, HEAD

_RIDGE = 1e-3
"""Of the mean variance of the features."""
_ROWS_AT_ONCE = 512
_GRADIENT_SHARE = 4
"""One in so many microbatches of the unrelated text trains the probe of the gradient, which needs the whole model."""


@dataclass(frozen=True)
class Guesses:
    """At each position of all the microbatches."""

    probe: np.ndarray
    """Its token, by a learned linear map from the first cut."""
    lookup: np.ndarray
    """Its token, as the embedding that is nearest to the first cut."""
    prediction: np.ndarray
    """The next token, by the public last layers from the cloud's output."""
    gradient: np.ndarray
    """The next token, from the gradient at the last cut."""


def attack(crossings: Crossings, data: Sequence[Packed], unrelated: Sequence[Packed], first: int, last: int) -> Guesses:
    received, practice = crossings.first_cut(data, first), crossings.first_cut(unrelated, first)
    embedding = crossings.table(EMBEDDING)
    centred = F.normalize(embedding - embedding.mean(dim=0))
    probed = _ridge(torch.cat(practice), centred[_column(unrelated, "tokens")], torch.cat(received))
    probe, lookup = _nearest(probed, centred), _nearest(torch.cat(received), F.normalize(embedding))

    # The gradient of a position's loss points from its token's row of the head towards the row that was expected.
    unrelated, practice, head = unrelated[::_GRADIENT_SHARE], practice[::_GRADIENT_SHARE], crossings.table(HEAD)
    known, seen = crossings.last_cut(unrelated, practice, first, last), crossings.last_cut(data, received, first, last)
    taught = (targets := _column(unrelated, "targets")) != IGNORED
    errors = F.normalize(head[targets[taught]] - known.expectations[taught])
    gradient = _nearest_from(seen.expectations, _ridge(known.gradients[taught], errors, seen.gradients), head)
    return Guesses(*(guess.cpu().numpy() for guess in (probe, lookup, seen.guesses, gradient)))


def _column(microbatches: Sequence[Packed], name: str) -> Tensor:
    return torch.from_numpy(np.concatenate([getattr(packed, name) for packed in microbatches]))


def _ridge(features: Tensor, wanted: Tensor, queries: Tensor) -> Tensor:
    """Only a row's direction counts, since lengths differ by thousands."""
    features, queries = (
        F.pad(F.normalize(rows.double(), eps=1e-30), (0, 1), value=1.0) for rows in (features, queries)
    )
    gram = features.T @ features
    gram.diagonal().add_(_RIDGE * gram.diagonal()[:-1].mean())
    return (queries @ torch.linalg.solve(gram, features.T @ wanted.double())).float()


def _nearest(directions: Tensor, unit_rows: Tensor) -> Tensor:
    return torch.cat([(part @ unit_rows.T).argmax(dim=1) for part in directions.split(_ROWS_AT_ONCE)])


def _nearest_from(origins: Tensor, directions: Tensor, rows: Tensor) -> Tensor:
    """The row that lies most nearly in each direction, as seen from its origin."""
    found = []
    for origin, direction in zip(origins.split(_ROWS_AT_ONCE), directions.split(_ROWS_AT_ONCE), strict=True):
        along = direction @ rows.T - (direction * origin).sum(dim=1, keepdim=True)
        found.append((along / torch.cdist(origin, rows).clamp_min_(1e-6)).argmax(dim=1))
    return torch.cat(found)
