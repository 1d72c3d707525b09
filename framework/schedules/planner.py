"""Finds an order by list scheduling: whenever a rank falls idle, it takes its most urgent ready action."""

import bisect
import functools
from collections import Counter
from collections.abc import Callable

from framework.schedules.actions import Action, Kind, Order, Topology
from framework.schedules.costs import Costs
from framework.schedules.simulator import Simulation, peak_held, run_simulation, simulate

_GOOD_ENOUGH = 1.01
"""One more microbatch in flight is not worth its memory for less than 1% of the step time."""

Priority = Callable[[Action], tuple[int, ...]]


def _backwards_first(action: Action) -> tuple[int, ...]:
    """Hands gradients back as early as possible. Weight gradients hold nobody up, so they come last."""
    return action.kind is Kind.WEIGHT_GRADIENT, action.kind is Kind.FORWARD, action.stage, action.microbatch


def _oldest_first(action: Action) -> tuple[int, ...]:
    """Feeds the pipeline, then serves the oldest microbatch. Nobody waits for stage 0's backward pass."""
    can_wait = action.kind is Kind.WEIGHT_GRADIENT or (action.stage == 0 and action.kind is not Kind.FORWARD)
    return can_wait, action.stage > 0, action.microbatch


_PRIORITIES = _backwards_first, _oldest_first  # Neither wins for all costs.


def plan_order(topology: Topology, microbatches: int, costs: Costs, max_in_flight: int | None, rival: Order) -> Order:
    """Plans the order with the fewest microbatches in flight that is about as fast as any.

    It is never slower in simulation than `rival`, unless that has more in flight than `max_in_flight`.
    """
    most = min(microbatches, max_in_flight or microbatches)

    @functools.cache
    def best(limit: int) -> Simulation:
        tries = (run_simulation(_Greedy(topology, microbatches, limit, rule), topology, costs) for rule in _PRIORITIES)
        return min(tries, key=lambda simulation: simulation.step_seconds)

    target = best(most).step_seconds * _GOOD_ENOUGH
    if in_flight(rival, topology) <= most:
        rival_seconds = simulate(rival, topology, costs).step_seconds
        if rival_seconds < best(most).step_seconds:
            return rival
        target = min(target, rival_seconds)
    limits = range(1, most)
    fewest = 1 + bisect.bisect_left(limits, True, key=lambda limit: best(limit).step_seconds <= target)
    return best(fewest).order


def in_flight(order: Order, topology: Topology) -> int:
    """Returns the most microbatches that any one stage holds at once."""
    ones = [1] * topology.stages
    return max(
        int(peak_held((action for action in order[rank] if action.stage == stage), ones, ones))
        for stage, rank in enumerate(topology.stage_ranks)
    )


class _Greedy:
    """A greedy `Chooser`. Each stage takes its microbatches in ascending order, so no plan changes the result."""

    def __init__(self, topology: Topology, microbatches: int, limit: int, priority: Priority) -> None:
        self._stages = [topology.stages_of(rank) for rank in range(topology.ranks)]
        self._microbatches, self._limit, self._priority = microbatches, limit, priority
        self._taken: Counter[tuple[Kind, int]] = Counter()

    def __call__(self, rank: int, has_input: Callable[[Action], bool]) -> Action | None:
        ready = [action for stage in self._stages[rank] for action in self._next(stage) if has_input(action)]
        action = min(ready, key=self._priority, default=None)
        if action:
            self._taken[action.kind, action.stage] += 1
        return action

    def _next(self, stage: int) -> list[Action]:
        kinds = Kind.FORWARD, Kind.INPUT_GRADIENT, Kind.WEIGHT_GRADIENT
        forwards, inputs, weights = taken = [self._taken[kind, stage] for kind in kinds]
        bounds = min(self._microbatches, weights + self._limit), forwards, inputs
        return [Action(kind, stage, n) for kind, n, bound in zip(kinds, taken, bounds, strict=True) if n < bound]
