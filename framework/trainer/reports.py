"""The few numbers that each rank reports after a round, and what they come to for the whole model."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from framework.schedules import Costs, Kind
from framework.schedules.spans import NORM, UPDATE, Span

_SHARES = {
    # Of an action's time, what goes to the forward pass, the input gradient and the weight gradient.
    Kind.FORWARD: (1, 0, 0),
    Kind.BACKWARD: (0, 0.5, 0.5),
    Kind.INPUT_GRADIENT: (0, 1, 0),
    Kind.WEIGHT_GRADIENT: (0, 0, 1),
}


def timings(spans: Iterable[Span], stages: int) -> list[float]:
    """The tail of a rank's report: seconds spent on the norm and the update, then three sums a stage."""
    seconds = [0.0] * (1 + 3 * stages)
    for span in spans:
        if span.name in (NORM, UPDATE):
            seconds[0] += span.end - span.start
        elif action := span.action:
            for offset, share in enumerate(_SHARES[action.kind]):
                seconds[1 + 3 * action.stage + offset] += share * (span.end - span.start)
    return seconds


@dataclass(frozen=True)
class StepReport:
    loss_sum: float
    grad_norm: float
    weight_norm: float
    zero_gradients: int
    seconds: Costs
    """Of each stage's slowest rank, for all its microbatches together."""

    @classmethod
    def combine(cls, rows: Sequence[Sequence[float]], norm_type: float, loss_scale: float = 1.0) -> "StepReport":
        """Each row is one rank's loss, `norms.statistics` and `timings`."""
        losses, grad_norms, weight_norms, zeros, updates, *stages = zip(*rows, strict=True)
        slowest = [max(column) for column in stages]
        return cls(
            loss_sum=sum(losses),
            grad_norm=_norm(grad_norms, norm_type) / loss_scale,
            weight_norm=_norm(weight_norms, 2),
            zero_gradients=int(sum(zeros)),
            seconds=Costs(slowest[0::3], slowest[1::3], slowest[2::3], update=max(updates)),
        )


def _norm(norms: Sequence[float], norm_type: float) -> float:
    """The norm of a vector is the norm of the norms of its parts."""
    if any(map(math.isnan, norms)):
        return math.nan
    largest = max(norms)
    if largest in (0, math.inf) or norm_type == math.inf:
        return largest
    return largest * sum((norm / largest) ** norm_type for norm in norms) ** (1 / norm_type)
