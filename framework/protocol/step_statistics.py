"""The few numbers that each rank reports after a round, and what they come to for the whole model."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from framework.model.nn.microbatch import AUXILIARY_LOSSES, LOAD_BALANCING, MTP, ROUTER_Z
from framework.model.spec.architecture import Architecture
from framework.schedules import Costs, Kind
from framework.schedules.spans import NORM, UPDATE, Span

FIRST_COUNT = 3 + len(AUXILIARY_LOSSES)
"""In a rank's report, the losses and the norms come before this place, and counts and times from it on."""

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


def slowest(ranks: Sequence[Sequence[float]]) -> Costs:
    """From the `timings` of all ranks."""
    update, *stages = map(max, zip(*ranks, strict=True))
    return Costs(stages[0::3], stages[1::3], stages[2::3], update=update)


@dataclass(frozen=True)
class StepStatistics:
    loss_sum: float
    auxiliary_sums: dict[str, float]
    grad_norm: float
    weight_norm: float
    zero_gradients: int
    seconds: Costs
    """Of each stage's slowest rank, for all its microbatches together."""

    @classmethod
    def combine(cls, rows: Sequence[Sequence[float]], norm_type: float, loss_scale: float = 1.0) -> "StepStatistics":
        """Each row is one rank's loss, its auxiliary losses, `norms.statistics` and `timings`."""
        losses, *columns = zip(*rows, strict=True)
        auxiliary = {name: sum(columns.pop(0)) for name in AUXILIARY_LOSSES}
        grad_norms, weight_norms, zeros = columns[:3]
        return cls(
            loss_sum=sum(losses),
            auxiliary_sums=auxiliary,
            grad_norm=_norm(grad_norms, norm_type) / loss_scale,
            weight_norm=_norm(weight_norms, 2),
            zero_gradients=int(sum(zeros)),
            seconds=slowest([row[FIRST_COUNT + 1 :] for row in rows]),
        )

    def losses(self, model: Architecture, tokens: int, supervised_tokens: int) -> dict[str, float]:
        """As metrics. Each auxiliary loss is the mean over its layers, without its coefficient."""
        routers = sum(bool(model.of_layer(n).num_moe_experts) for n in range(model.num_layers + model.mtp_num_layers))
        counts = {
            LOAD_BALANCING: tokens * routers * (model.moe_router_load_balancing_type != "none"),
            ROUTER_Z: tokens * routers * bool(model.moe_z_loss_coeff),
            MTP: supervised_tokens * model.mtp_num_layers,
        }
        auxiliary = {f"train/{name}": self.auxiliary_sums[name] / count for name, count in counts.items() if count}
        return {"train/loss": self.loss_sum / supervised_tokens, **auxiliary}


def _norm(norms: Sequence[float], norm_type: float) -> float:
    """The norm of a vector is the norm of the norms of its parts."""
    if any(map(math.isnan, norms)):
        return math.nan
    largest = max(norms)
    if largest in (0, math.inf) or norm_type == math.inf:
        return largest
    return largest * sum((norm / largest) ** norm_type for norm in norms) ** (1 / norm_type)
