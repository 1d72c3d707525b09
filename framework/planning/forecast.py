"""Predicts one step of a scenario: its microbatches, its memory, its timeline and its traffic."""

import functools
import statistics
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from framework.layout.traffic import data_parallel_bytes, pass_bytes, tied_bytes
from framework.planning.costs import CostModel
from framework.planning.fit import Fit, judge_fit, microbatch_tokens
from framework.planning.scenario import Scenario
from framework.schedules import Kind, Order
from framework.schedules.simulator import Simulation, simulate
from framework.schedules.spans import UPDATE, Span


@dataclass(frozen=True)
class Forecast:
    """A run's mean step. A `rank` here is a pipeline rank, and stands for each of its ranks."""

    model: CostModel
    microbatch_tokens: int
    """`parallelism.microbatch_tokens`, with `auto` resolved."""
    microbatches: int
    order: Order
    fit: Fit

    @property
    def scenario(self) -> Scenario:
        return self.model.scenario

    @cached_property
    def simulation(self) -> Simulation:
        return simulate(self.order, self.scenario.placement.topology, self.model.costs(self.microbatches))

    @property
    def step_seconds(self) -> float:
        return self.simulation.step_seconds

    @property
    def computed_tokens(self) -> float:
        return self.scenario.computed_tokens(self.microbatches)

    @property
    def mean_microbatch_tokens(self) -> float:
        return self.computed_tokens / self.scenario.placement.grid.replicas / self.microbatches

    def idle_share(self, rank: int) -> float:
        busy = sum(map(self.simulation.costs.of, self.order[rank])) + self._updates[rank]
        return max(0.0, 1 - busy / self.step_seconds)

    @property
    def mean_idle_share(self) -> float:
        return statistics.mean(map(self.idle_share, range(len(self.order))))

    @property
    def link_bytes(self) -> float:
        """The bytes that cross the link in one step, in both directions."""
        topology = self.scenario.placement.topology
        transfers = filter(None, (topology.output_of(action) for actions in self.order for action in actions))
        crossings = sum(topology.crosses_link(*topology.ends(transfer)) for transfer in transfers)
        return crossings / self.microbatches * self.computed_tokens * self.scenario.link_token_bytes

    def sent_bytes(self, rank: int) -> dict[str, float]:
        """The bytes that a rank sends within its site in one step, by the kind of parallelism."""
        placement = self.scenario.placement
        estimate = self.scenario.estimates[rank]
        topology = placement.topology
        block = placement.grid.blocks[rank]
        served = placement.grid.replicas_per_rank(rank)
        tokens = self.mean_microbatch_tokens * served
        sent = dict.fromkeys(("dp", "ep", "cp", "tp", "pp"), 0.0)
        sent["dp"] = data_parallel_bytes(estimate.weights, block).total(self.microbatches * served)
        sent["pp"] = tied_bytes(placement, rank)

        passes = Counter[int]()
        for action in self.order[rank]:
            if action.kind is not Kind.WEIGHT_GRADIENT:
                passes[action.stage] += 1 if action.kind is Kind.FORWARD else self.model.backward_passes
            transfer = topology.output_of(action)
            receiver = topology.ends(transfer)[1] if transfer else rank
            if receiver != rank and not topology.crosses_link(rank, receiver):
                sent["pp"] += placement.architecture.stream_size * estimate.precision.param_bytes * tokens / block.cp
        for stage, count in passes.items():
            for kind, size in pass_bytes(placement, stage, estimate.precision).items():
                sent[kind] += count * size * tokens
        return {kind: size for kind, size in sent.items() if size}

    def spans(self) -> list[Span]:
        firsts = [block.first for block in self.scenario.placement.grid.blocks]
        actions = [Span(firsts[p.rank], str(p.action), p.start, p.end) for p in self.simulation.timed_actions]
        start = self.step_seconds - self.simulation.costs.update
        return actions + [Span(n, UPDATE, start, start + each) for n, each in zip(firsts, self._updates, strict=True)]

    @cached_property
    def _updates(self) -> list[float]:
        return self.model.update_seconds(self.microbatches)


def forecast(scenario: Scenario, model: CostModel | None = None) -> Forecast:
    """Sizes the microbatches and orders their actions as a run would. `model` may have other rates than its own."""
    model = model or CostModel.of(scenario)

    @functools.cache
    def order(microbatches: int) -> Order:
        return scenario.placement.topology.pruned(scenario.schedule.order(microbatches, model.costs(microbatches)))

    tokens = microbatch_tokens(scenario, order)
    microbatches = scenario.count_microbatches(tokens)
    return Forecast(model, tokens, microbatches, order(microbatches), judge_fit(scenario, tokens, order))
