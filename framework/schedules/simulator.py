"""A discrete-event simulator of pipeline schedules. It needs no model and no ranks."""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from framework.schedules.actions import Action, Kind, Order, Topology, Transfer
from framework.schedules.costs import Costs


class TimedAction(NamedTuple):
    rank: int
    action: Action
    start: float
    end: float


@dataclass(frozen=True)
class Simulation:
    """The simulated timeline of one step."""

    topology: Topology
    costs: Costs
    timed_actions: list[TimedAction]
    """The actions in the order in which they end, so that each comes after all that it waits for."""

    @property
    def order(self) -> Order:
        return [[p.action for p in self.timed_actions if p.rank == rank] for rank in range(self.topology.ranks)]

    @property
    def step_seconds(self) -> float:
        """The step's duration. The leader waits for every rank's report, and the cloud's crosses the link."""
        reports = (p.end + self.costs.link_delay * self.topology.crosses_link(p.rank, 0) for p in self.timed_actions)
        return max(reports) + self.costs.update

    def idle_share(self, rank: int) -> float:
        busy = sum(p.end - p.start for p in self.timed_actions if p.rank == rank) + self.costs.update
        return 1 - busy / self.step_seconds


def peak_held(actions: Iterable[Action], sizes: Sequence[float], deferred: Sequence[float]) -> float:
    """Returns peak activation memory. A microbatch holds `sizes[stage]`, then `deferred[stage]` from I to W."""
    held = peak = 0.0
    for kind, stage, _ in actions:
        held += {
            Kind.FORWARD: sizes[stage],
            Kind.BACKWARD: -sizes[stage],
            Kind.INPUT_GRADIENT: deferred[stage] - sizes[stage],
            Kind.WEIGHT_GRADIENT: -deferred[stage],
        }[kind]
        peak = max(peak, held)
    return peak


Chooser = Callable[[int, Callable[[Action], bool]], Action | None]
"""Chooses an idle rank's next action, given a test of whether an action's input has arrived."""


def simulate(order: Order, topology: Topology, costs: Costs) -> Simulation:
    """Simulates `order` as far as it gets: after a deadlock, the result lacks some actions."""
    waiting = [deque(actions) for actions in order]

    def next_in_line(rank: int, has_input: Callable[[Action], bool]) -> Action | None:
        return waiting[rank].popleft() if waiting[rank] and has_input(waiting[rank][0]) else None

    return run_simulation(next_in_line, topology, costs)


def run_simulation(choose: Chooser, topology: Topology, costs: Costs) -> Simulation:
    """Advances the clock, starting the actions that `choose` picks, until no rank can start any more."""
    events: list[tuple[float, int, TimedAction | Transfer]] = []  # an action ends, or a tensor arrives
    arrived: set[Transfer | None] = {None}
    wire_free = {True: 0.0, False: 0.0}  # by direction
    idle = set(range(topology.ranks))
    timed_actions: list[TimedAction] = []
    now, serial = 0.0, 0

    def enqueue(time: float, event: TimedAction | Transfer) -> None:
        nonlocal serial
        serial += 1
        heapq.heappush(events, (time, serial, event))

    def arrival(transfer: Transfer) -> float:
        sender, receiver = topology.ends(transfer)
        if not topology.crosses_link(sender, receiver):
            return now
        wire_free[sender == 0] = max(now, wire_free[sender == 0]) + costs.link_transfer
        return wire_free[sender == 0] + costs.link_delay

    woken = set(idle)
    while True:
        for rank in sorted(woken & idle):
            if action := choose(rank, lambda action: topology.input_of(action) in arrived):
                idle.remove(rank)
                enqueue(end := now + costs.of(action), TimedAction(rank, action, now, end))
        if not events:
            return Simulation(topology, costs, timed_actions)
        now, woken = events[0][0], set()
        while events and events[0][0] <= now:
            event = heapq.heappop(events)[2]
            if isinstance(event, Transfer):
                arrived.add(event)
                woken.add(topology.stage_ranks[event.target])
                continue
            timed_actions.append(event)
            idle.add(event.rank)
            woken.add(event.rank)
            if transfer := topology.output_of(event.action):
                enqueue(arrival(transfer), transfer)
