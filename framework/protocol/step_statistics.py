"""The few numbers that each rank reports after a step, and their reduction to those of the whole model."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from pydantic import Field

from framework.config.settings import CountOrZero, NonNegative, Reduction
from framework.errors import LinkError
from framework.model.nn.microbatch import AUXILIARY_LOSSES, LOAD_BALANCING, MTP, ROUTER_Z
from framework.model.spec.architecture import Architecture
from framework.model.spec.blocks import all_blocks
from framework.optim.clipping.decisions import total_norm
from framework.schedules import Costs, Kind
from framework.schedules.spans import NORM, UPDATE, Span

_TIME_SHARES = {
    # Of an action's time, what goes to the forward pass, the input gradient and the weight gradient.
    Kind.FORWARD: (1, 0, 0),
    Kind.BACKWARD: (0, 0.5, 0.5),
    Kind.INPUT_GRADIENT: (0, 1, 0),
    Kind.WEIGHT_GRADIENT: (0, 0, 1),
}


class Timings(NamedTuple):
    """The seconds that one rank spent in a step. The lists have an entry for each stage."""

    forward: list[NonNegative]
    input_gradient: list[NonNegative]
    weight_gradient: list[NonNegative]
    update: NonNegative
    """On the norm and the optimizer."""

    @classmethod
    def of(cls, spans: Iterable[Span], stages: int) -> "Timings":
        passes = [[0.0] * stages for _ in range(3)]
        update = 0.0
        for span in spans:
            if span.name in (NORM, UPDATE):
                update += span.end - span.start
            elif action := span.action:
                for seconds, share in zip(passes, _TIME_SHARES[action.kind], strict=True):
                    seconds[action.stage] += share * (span.end - span.start)
        forward, input_gradient, weight_gradient = passes
        return cls(forward, input_gradient, weight_gradient, update)


def slowest(ranks: Sequence[Timings]) -> Costs:
    """The seconds of each stage's slowest rank."""

    def by_stage(seconds: Iterable[list[float]]) -> list[float]:
        return [max(stage) for stage in zip(*seconds, strict=True)]

    return Costs(
        by_stage(rank.forward for rank in ranks),
        by_stage(rank.input_gradient for rank in ranks),
        by_stage(rank.weight_gradient for rank in ranks),
        update=max(rank.update for rank in ranks),
    )


class WorkerMetric(NamedTuple):
    """One rank's contribution to a metric of a `WorkerCallback`."""

    name: Annotated[str, Field(pattern=r"^[\w./-]{1,200}$")]
    reduction: Reduction
    value: float


class RankStatistics(NamedTuple):
    """One rank's share of a step. Its norms and counts cover the shards that it owns."""

    objective_sums: dict[str, float]
    """Of the loss and the objective's metrics. Only a rank with the head has any."""
    auxiliary_sums: dict[str, float]
    grad_norm: float
    weight_norm: float
    zero_gradients: NonNegative
    timings: Timings
    metrics: Annotated[list[WorkerMetric], Field(max_length=10_000)]
    tensor_norms: list[tuple[CountOrZero, float]]
    """On request, the number of each logical tensor of which it owns a shard, and that shard's gradient norm."""

    def fits(self, stages: int) -> bool:
        """Whether it has a time for each of so many stages, and each auxiliary loss."""
        lists = self.timings.forward, self.timings.input_gradient, self.timings.weight_gradient
        return {*map(len, lists)} == {stages} and self.auxiliary_sums.keys() == set(AUXILIARY_LOSSES)


@dataclass(frozen=True)
class StepStatistics:
    """A step's numbers for the whole model."""

    objective_sums: dict[str, float]
    auxiliary_sums: dict[str, float]
    grad_norm: float
    weight_norm: float
    zero_gradients: int
    seconds: Costs
    """Of each stage's slowest rank, for all its microbatches together."""
    worker_metrics: dict[str, float]
    tensor_norms: dict[int, float]

    @classmethod
    def reduce(cls, ranks: Sequence[RankStatistics], norm_type: float, loss_scale: float = 1.0) -> "StepStatistics":
        shards = defaultdict(list)
        for number, norm in (pair for rank in ranks for pair in rank.tensor_norms):
            shards[number].append(norm)
        return cls(
            objective_sums=summed(rank.objective_sums for rank in ranks),
            auxiliary_sums=summed(rank.auxiliary_sums for rank in ranks),
            grad_norm=total_norm([rank.grad_norm for rank in ranks], norm_type) / loss_scale,
            weight_norm=total_norm([rank.weight_norm for rank in ranks]),
            zero_gradients=int(sum(rank.zero_gradients for rank in ranks)),
            seconds=slowest([rank.timings for rank in ranks]),
            worker_metrics=_reduce_metrics(metric for rank in ranks for metric in rank.metrics),
            tensor_norms={number: total_norm(shards[number], norm_type) / loss_scale for number in sorted(shards)},
        )

    def losses(self, model: Architecture, tokens: int, supervised_tokens: int, denominator: float) -> dict[str, float]:
        """The mean losses by name. Each auxiliary loss is the mean over its layers, without its coefficient."""
        routers = sum(1 for block in all_blocks(model) if block.experts_per_token)
        counts = {
            LOAD_BALANCING: tokens * routers if model.moe_router_load_balancing_type != "none" else 0,
            ROUTER_Z: tokens * routers if model.moe_z_loss_coeff else 0,
            MTP: supervised_tokens * model.mtp_num_layers,
        }
        auxiliary = {name: self.auxiliary_sums[name] / count for name, count in counts.items() if count}
        return {name: total / denominator for name, total in self.objective_sums.items()} | auxiliary


def summed(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Adds up the values of each name."""
    totals: defaultdict[str, float] = defaultdict(float)
    for name, value in (pair for part in parts for pair in part.items()):
        totals[name] += value
    return dict(totals)


_REDUCTIONS: dict[Reduction, Callable[[Sequence[float]], float]] = {
    "sum": sum,
    "mean": lambda values: sum(values) / len(values),
    "max": max,
    "min": min,
    "norm": total_norm,
}


def _reduce_metrics(metrics: Iterable[WorkerMetric]) -> dict[str, float]:
    """The prefix keeps a cloud from writing the leader's own metrics."""
    values = defaultdict(list)
    reductions: dict[str, Reduction] = {}
    for metric in metrics:
        name = f"worker/{metric.name}"
        values[name].append(metric.value)
        if reductions.setdefault(name, metric.reduction) != metric.reduction:
            raise LinkError(f"The sites' worker callbacks disagree on the reduction of {name}.")
    return {
        name: math.nan if any(map(math.isnan, each)) else _REDUCTIONS[reductions[name]](each)
        for name, each in values.items()
    }
