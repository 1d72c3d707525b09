"""The interface of an objective, and what it sees of a microbatch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from framework.config.settings import Rollouts

LOSS = "loss"
REFERENCE_LOG_PROBS = "reference_log_probs"


@dataclass(frozen=True)
class SupervisedTokens:
    """The supervised tokens of some whole samples, end to end. In a pair, the chosen sample precedes the rejected."""

    log_probs: Tensor
    """The log-probability of each token, in float64."""
    sample_ids: Tensor
    """The sample that each token is of, counted from 0."""
    counts: Tensor
    """The number of tokens of each sample, which is at least 1."""
    values: Tensor
    """What `Objective.from_logits` has returned for each token, or zeros."""
    group_ids: Tensor
    """The group that each sample is of, counted from 0. The samples of a group follow each other."""
    sample_fields: Mapping[str, Tensor] = field(default_factory=dict)
    """The samples' named numbers, one for each sample, in float64."""
    token_fields: Mapping[str, Tensor] = field(default_factory=dict)
    """The same with one for each token."""

    @property
    def reference_log_probs(self) -> Tensor:
        """With `Objective.needs_reference`, each sample's summed log-probability under the starting model, else 0."""
        if REFERENCE_LOG_PROBS in self.sample_fields:
            return self.sample_fields[REFERENCE_LOG_PROBS]
        return torch.zeros_like(self.counts, dtype=torch.float64)

    def sum_by_sample(self, of_tokens: Tensor) -> Tensor:
        """Sums a number for each token into one for each sample."""
        return of_tokens.new_zeros(len(self.counts)).index_add(0, self.sample_ids, of_tokens)


class Objective(ABC):
    """A loss: a sum over a step's samples, divided by a count for the whole step.

    It runs on the ranks of the last stage, one microbatch at a time. So a sample's terms must depend on that sample
    alone, or on its group, and an objective keeps no state.
    """

    takes_pairs: bool = False
    """Whether it needs preference data. A pair is a group of two samples."""
    needs_reference: bool = False
    wants_logits: bool = False
    """Whether `from_logits` is called."""
    is_linear: bool = False
    """Whether `loss` is linear in the log-probabilities and the values. The head then makes one pass, and not two."""
    temperature: float = 1.0
    """The logits are divided by it."""

    @abstractmethod
    def loss(self, tokens: SupervisedTokens) -> Tensor | Mapping[str, Tensor]:
        """Returns the terms of the loss, which are summed. In a mapping they are `loss`, and the rest are metrics."""

    def denominator(self, counts: Sequence[int]) -> float:
        """What the sums are divided by, given how many supervised tokens each sample of a step or a split has."""
        return sum(counts)

    def from_logits(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Returns a differentiable number for each row of a block of logits, positions x whole vocabulary, in fp32."""
        raise NotImplementedError("wants_logits is set, and from_logits is not defined")

    @property
    def rollouts(self) -> Rollouts | None:
        """Set if the data has prompts, and the run trains on the model's own answers to them."""
        return None

    def for_evaluation(self) -> "Objective":
        """The objective whose loss is `val/loss` and `test/loss`."""
        return self


def summed_terms(objective: Objective, tokens: SupervisedTokens) -> dict[str, Tensor]:
    """The sums of the loss and of each metric, in float64."""
    terms = objective.loss(tokens)
    named = terms if isinstance(terms, Mapping) else {LOSS: terms}
    return {name: each.double().sum() for name, each in named.items()}
