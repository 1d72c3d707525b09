"""The sums that an evaluation gathers, and the metrics that follow from them."""

from dataclasses import dataclass, field

from framework.objectives import Objective
from framework.protocol.commands import EvaluationSums
from framework.protocol.step_statistics import summed


@dataclass(frozen=True)
class EvaluationTotals:
    """The ranks' sums over some samples. Those of several rounds or splits can be added."""

    rows: list[EvaluationSums] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    """The number of supervised tokens of each sample."""

    def __add__(self, other: "EvaluationTotals") -> "EvaluationTotals":
        return EvaluationTotals(self.rows + other.rows, self.counts + other.counts)

    def metrics(self, objective: Objective) -> dict[str, float]:
        """The objective's means, with the cross-entropy and the accuracy. Those two leave rejected answers out."""
        denominator = objective.denominator(self.counts)
        means = {name: total / denominator for name, total in summed(row.objective for row in self.rows).items()}
        tokens = sum(self.counts[::2] if objective.takes_pairs else self.counts)
        means["cross_entropy"] = -sum(row.log_likelihood for row in self.rows) / tokens
        means["token_accuracy"] = sum(row.top_tokens for row in self.rows) / tokens
        return means
