"""Turns an order into each rank's program: its actions, with sends and receives placed between them."""

from dataclasses import dataclass

from framework.schedules.actions import Action, Order, Topology, Transfer
from framework.schedules.costs import Costs
from framework.schedules.simulator import simulate


@dataclass(frozen=True)
class Send:
    transfer: Transfer


@dataclass(frozen=True)
class Receive:
    """Posts a receive. The action that needs the tensor is the one that waits for it."""

    transfer: Transfer


Program = list[Action | Send | Receive]


def place_transfers(order: Order, topology: Topology) -> list[Program]:
    """Inserts sends and receives. All programs follow one global sequence, so no two ranks can wait for each other.

    That sequence is the order in which the actions end in a simulation, with each transfer right behind
    the action that produces it. A receive therefore lands just ahead of the action during which its
    tensor is due: early enough to overlap with compute, and no earlier.
    """
    programs: list[Program] = [[] for _ in order]
    for timed in simulate(order, topology, Costs.from_forward([1.0] * topology.stages)).timed_actions:
        programs[timed.rank].append(timed.action)
        if transfer := topology.output_of(timed.action):
            sender, receiver = topology.ends(transfer)
            programs[sender].append(Send(transfer))
            programs[receiver].append(Receive(transfer))
    return programs
