"""Finds an order by list scheduling: whenever a rank falls idle, it takes its most urgent ready action."""

import functools
import itertools
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from framework.schedules.actions import Action, Kind, Order, Topology, passes
from framework.schedules.costs import Costs
from framework.schedules.simulator import Arrivals, Chooser, Simulation, peak_held, run_simulation, simulate

_GOOD_ENOUGH = 1.01
"""One more microbatch in flight is not worth its memory for less than 1% of the step time."""
_LEAST_GROWTH = 1.125
"""Each limit that is tried costs a simulation of the whole step, so from 16 on, some are skipped."""
_KINDS = Kind.FORWARD, Kind.INPUT_GRADIENT, Kind.WEIGHT_GRADIENT

Priority = Callable[[Action], tuple[int, ...]]
_RankedActions = dict[tuple[Kind, int], list[tuple[tuple[int, ...], Action]]]
"""For each kind and each stage, the actions in ascending order of microbatch, each with its priority."""


@dataclass(slots=True)
class _Queue:
    """One kind of action on one stage, and how many of them have been taken."""

    actions: list[tuple[tuple[int, ...], Action]]
    arrived: Container[int]
    taken: int = 0


def _backwards_first(action: Action) -> tuple[int, ...]:
    """Hands gradients back as early as possible. No stage waits for weight gradients, so they come last."""
    return action.kind is Kind.WEIGHT_GRADIENT, action.kind is Kind.FORWARD, action.stage, action.microbatch


def _oldest_first(action: Action) -> tuple[int, ...]:
    """Feeds the pipeline, then serves the oldest microbatch. Nobody waits for stage 0's backward pass."""
    can_wait = action.kind is Kind.WEIGHT_GRADIENT or (action.stage == 0 and action.kind is not Kind.FORWARD)
    return can_wait, action.stage > 0, action.microbatch


_PRIORITIES: tuple[Priority, ...] = _backwards_first, _oldest_first  # Neither wins for all costs.


def plan_order(
    topology: Topology, microbatches: int, costs: Costs, max_in_flight: int | None, baseline: Order
) -> Order:
    """Plans the order with the fewest microbatches in flight that is about as fast as any.

    It is never slower in simulation than `baseline`, unless that has more in flight than `max_in_flight`.
    """
    most = min(microbatches, max_in_flight or microbatches)
    actions = {(kind, stage): passes(kind, stage, microbatches) for kind in _KINDS for stage in range(topology.stages)}
    ranked = {rule: {key: [(rule(each), each) for each in actions[key]] for key in actions} for rule in _PRIORITIES}

    @functools.cache
    def planned(limit: int, rule: Priority) -> Simulation:
        def chooser(rank: int, arrivals: Arrivals) -> Chooser:
            return _greedy(topology.stages_of(rank), ranked[rule], limit, arrivals)

        return run_simulation(chooser, topology, costs)

    rules = sorted(_PRIORITIES, key=lambda rule: planned(most, rule).step_seconds)
    fastest = planned(most, rules[0])
    target = fastest.step_seconds * _GOOD_ENOUGH
    if in_flight(baseline, topology) <= most:
        baseline_seconds = simulate(baseline, topology, costs).step_seconds
        if baseline_seconds < fastest.step_seconds:
            return baseline
        target = min(target, baseline_seconds)

    limit = _fewest_in_flight(topology, microbatches, costs, target)
    while limit < most:
        for rule in rules:
            if planned(limit, rule).step_seconds <= target:
                return planned(limit, rule).order
        # While the limit is what slows a step down, the time falls about in proportion to it.
        shortfall = min(planned(limit, rule).step_seconds for rule in rules) / target
        limit = max(limit + 1, int(limit * max(shortfall, _LEAST_GROWTH)))
    return fastest.order


def _fewest_in_flight(topology: Topology, microbatches: int, costs: Costs, seconds: float) -> int:
    """A lower bound for a step of this length: stage 0 holds each microbatch for its whole round trip."""
    crossings = sum(topology.crosses_link(*pair) for pair in itertools.pairwise(topology.stage_ranks))
    on_link = 2 * crossings * (costs.link_delay + costs.link_transfer)
    round_trip = sum(costs.forward) + sum(costs.input_gradient) + costs.weight_gradient[0] + on_link
    trips = seconds / round_trip if round_trip else microbatches
    return math.ceil(microbatches / max(1, math.floor(trips + 1e-9)))


def in_flight(order: Order, topology: Topology) -> int:
    """Returns the most microbatches that any one stage holds at once."""
    ones = [1] * topology.stages
    return max(
        int(peak_held((action for action in order[rank] if action.stage == stage), ones, ones))
        for stage, rank in enumerate(topology.stage_ranks)
    )


def _greedy(stages: Sequence[int], ranked: _RankedActions, limit: int, arrivals: Arrivals) -> Chooser:
    """A rank's greedy chooser. Each stage takes its microbatches in ascending order, so no plan changes the result."""
    rules = []  # Each has a queue, another queue, and how far the first may be ahead of the other.
    for stage in stages:
        forward, input_gradient, weight_gradient = (_Queue(ranked[k, stage], arrivals[k, stage]) for k in _KINDS)
        rules += [(forward, weight_gradient, limit), (input_gradient, forward, 0), (weight_gradient, input_gradient, 0)]

    def choose() -> Action | None:
        best = None
        for queue, other, lead in rules:
            taken = queue.taken
            is_ready = taken < other.taken + lead and taken < len(queue.actions) and taken in queue.arrived
            if is_ready and (best is None or queue.actions[taken][0] < best.actions[best.taken][0]):
                best = queue
        if best is None:
            return None
        best.taken += 1
        return best.actions[best.taken - 1][1]

    return choose
