"""Supervised fine-tuning."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from framework.config.settings import Decay, NonNegative
from framework.objectives.base import Objective, SupervisedTokens


@dataclass
class Sft(Objective):
    """The cross-entropy of the supervised tokens, with label smoothing and PaLM's z-loss on request."""

    label_smoothing: Decay = 0.0
    z_loss: NonNegative = 0.0
    average: Literal["token", "sample"] = "token"

    is_linear = True

    def __post_init__(self) -> None:
        self.wants_logits = bool(self.label_smoothing or self.z_loss)

    def from_logits(self, logits: Tensor, targets: Tensor) -> Tensor:
        log_z = logits.logsumexp(dim=1)
        return self.label_smoothing * (log_z - logits.mean(dim=1)) + self.z_loss * log_z.square()

    def loss(self, tokens: SupervisedTokens) -> Tensor:
        losses = tokens.values - (1 - self.label_smoothing) * tokens.log_probs
        return losses if self.average == "token" else tokens.sum_by_sample(losses) / tokens.counts

    def denominator(self, counts: Sequence[int]) -> float:
        return sum(counts) if self.average == "token" else len(counts)

    def for_evaluation(self) -> Objective:
        """The plain cross-entropy, so that runs with different options compare."""
        return Sft()
