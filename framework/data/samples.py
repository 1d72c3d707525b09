"""A sample, and a group of samples that an objective must see together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

IGNORED = -100
"""The label of a token that is not supervised, as in `transformers`."""


@dataclass(frozen=True)
class Sample:
    """The token ids of one training example, with its loss mask."""

    tokens: np.ndarray
    mask: np.ndarray
    """True for the tokens that the model learns to predict."""
    fields: Mapping[str, float | np.ndarray] = field(default_factory=dict)
    """Named numbers for the objective: one for the whole sample, or an array with one for each token."""

    @property
    def sequences(self) -> tuple["Sample", ...]:
        """The parts within which attention stays. A sample on its own is a group of one."""
        return (self,)


@dataclass(frozen=True)
class SampleGroup(Sample):
    """Samples that stay together in one microbatch, such as a chosen and a rejected answer.

    To the data order and to packing, a group is one sample, whose `tokens` are those of its members end to end.
    """

    members: tuple[Sample, ...] = ()

    @classmethod
    def of(cls, members: Sequence[Sample]) -> "SampleGroup":
        tokens = np.concatenate([member.tokens for member in members])
        mask = np.concatenate([member.mask for member in members])
        return cls(tokens, mask, members=tuple(members))

    @property
    def sequences(self) -> tuple[Sample, ...]:
        return self.members
