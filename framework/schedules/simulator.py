"""Plays actions against a clock, with no model and no ranks."""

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
    topology: Topology
    costs: Costs
    timed_actions: list[TimedAction]
    """In the order in which the actions end, so that each comes after all that it waits for."""

    @property
    def order(self) -> Order:
        return [[p.action for p in self.timed_actions if p.rank == rank] for rank in range(self.topology.ranks)]

    @property
    def step_seconds(self) -> float:
        """The leader decides once every rank has reported, and the cloud's report crosses the link."""
        reports = (p.end + self.costs.link_delay * self.topology.crosses_link(p.rank, 0) for p in self.timed_actions)
        return max(reports) + self.costs.update

    def idle_share(self, rank: int) -> float:
        busy = sum(p.end - p.start for p in self.timed_actions if p.rank == rank) + self.costs.update
        return 1 - busy / self.step_seconds

    def peak_activations(self, rank: int, sizes: Sequence[float], deferred: Sequence[float]) -> float:
        return peak_held((p.action for p in self.timed_actions if p.rank == rank), sizes, deferred)


def peak_held(actions: Iterable[Action], sizes: Sequence[float], deferred: Sequence[float]) -> float:
    """A microbatch takes `sizes[stage]` until its backward pass, and then `deferred[stage]` if some of that waits."""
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
"""Takes an idle rank and a test of whether an action's input has arrived. Gives the action to start."""


def simulate(order: Order, topology: Topology, costs: Costs) -> Simulation:
    """Plays `order` as far as it goes: a deadlock leaves the result short of some actions."""
    waiting = [deque(actions) for actions in order]

    def next_in_line(rank: int, has_input: Callable[[Action], bool]) -> Action | None:
        return waiting[rank].popleft() if waiting[rank] and has_input(waiting[rank][0]) else None

    return play(next_in_line, topology, costs)


def play(choose: Chooser, topology: Topology, costs: Costs) -> Simulation:
    """Runs the clock until no rank has anything left that it can start."""
    events: list[tuple[float, int, TimedAction | Transfer]] = []  # an action ends, or a tensor arrives
    arrived: set[Transfer | None] = {None}
    wire_free = {True: 0.0, False: 0.0}  # by direction
    idle = set(range(topology.ranks))
    timed_actions: list[TimedAction] = []
    now, serial = 0.0, 0

    def expect(time: float, event: TimedAction | Transfer) -> None:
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
                expect(end := now + costs.of(action), TimedAction(rank, action, now, end))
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
                expect(arrival(transfer), transfer)
