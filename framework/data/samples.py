"""A sample, and a group of samples that an objective must see together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from framework.errors import UserError

IGNORED = -100
"""The label of a token that is not supervised, as in `transformers`."""


@dataclass(frozen=True)
class Sample:
    """The token ids of one training example, with its loss mask. Both may be given as lists."""

    tokens: np.ndarray
    mask: np.ndarray
    """True for the tokens that the model learns to predict."""
    fields: Mapping[str, float | np.ndarray] = field(default_factory=dict)
    """Named numbers for the objective: one for the whole sample, or an array with one for each token."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokens", np.asarray(self.tokens))
        object.__setattr__(self, "mask", np.asarray(self.mask))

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


@dataclass(frozen=True)
class Prompt(Sample):
    """Tokens that the model is to answer, none of which is supervised, with what a reward needs of their record."""

    where: str = ""
    """The file and the line."""
    given: str | list[dict[str, Any]] = ""
    """The prompt as the record has it: text, or messages."""
    expected: str | None = None
    """The record's answer, if it has one."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The record's other columns."""


@dataclass
class Answer:
    """What the model has generated after a prompt, up to and with its stop token."""

    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    """Of each token, at the sampling temperature or, if that is 0, at 1. `top_k` and `top_p` do not count."""
    entropies: list[float] = field(default_factory=list)
    """Of each token's distribution. At a temperature of 0 they are 0."""
    has_stopped: bool = False
    """Whether it ends with a stop token, and not at a limit of its length."""

    def as_sample(self, **fields: Any) -> Sample:
        """A sample that supervises the answer. A field is one number, or one for each token of the answer."""
        if wrong := [name for name, value in fields.items() if np.shape(value) not in ((), (len(self.tokens),))]:
            raise UserError(f"The field {wrong[0]} must be a number, or one for each of {len(self.tokens)} tokens.")
        before = len(self.prompt)
        padded = {name: np.pad(value, (before, 0)) if np.ndim(value) else value for name, value in fields.items()}
        tokens = np.array([*self.prompt, *self.tokens], np.int64)
        return Sample(tokens, np.arange(len(tokens)) >= before, padded)
