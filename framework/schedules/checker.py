"""Proves that an order does all the work of a step, and that its ranks cannot block each other."""

from collections import defaultdict, deque
from collections.abc import Sequence

from framework.errors import UserError
from framework.schedules.actions import Action, Kind, Order, Topology, Transfer
from framework.schedules.programs import Program, Receive, Send, place_transfers

_TRAINING = ([Kind.FORWARD, Kind.BACKWARD], [Kind.FORWARD, Kind.INPUT_GRADIENT, Kind.WEIGHT_GRADIENT])
_FORWARD_ONLY = ([Kind.FORWARD],)


class ScheduleError(UserError):
    """An order that cannot be executed."""


def check(order: Order, topology: Topology, microbatches: int, *, training: bool = True) -> list[Program]:
    """Returns the programs that execute `order`, or raises a `ScheduleError` that names the faulty action."""
    _check_complete(order, topology, microbatches, training)
    programs = place_transfers(order, topology)
    stuck = []
    for rank, (actions, program) in enumerate(zip(order, programs, strict=True)):
        executed = sum(isinstance(instruction, Action) for instruction in program)
        if executed < len(actions):
            needed = topology.input_of(actions[executed])
            assert needed is not None
            stuck.append(f"rank {rank} waits at {actions[executed]} for stage {needed.source}")
    if stuck:
        raise ScheduleError(f"The order deadlocks: {'; '.join(stuck)}.")
    check_programs(programs, topology)
    return programs


def check_programs(programs: Sequence[Program], topology: Topology) -> None:
    """Checks the programs for deadlock, under the strictest rules that NCCL can impose.

    Nothing is buffered, there are no tags, and a posted send or receive stalls its rank until the peer has
    reached the matching one. What ends under these rules also ends under gloo's and the link's.
    """
    queues = [deque(program) for program in programs]
    received: set[Transfer | None] = {None}

    def advance(rank: int) -> bool:
        head = queues[rank][0]
        if isinstance(head, Receive) or (isinstance(head, Action) and topology.input_of(head) not in received):
            return False
        if isinstance(head, Send):
            receiver = topology.ends(head.transfer)[1]
            position = 1 if receiver == rank else 0
            if len(queues[receiver]) <= position or queues[receiver][position] != Receive(head.transfer):
                return False
            del queues[receiver][position]
            received.add(head.transfer)
        queues[rank].popleft()
        return True

    while any(queues):
        if not sum(advance(rank) for rank in range(len(queues)) if queues[rank]):
            stuck = "; ".join(f"rank {rank} at {queue[0]}" for rank, queue in enumerate(queues) if queue)
            raise ScheduleError(f"The sends and receives deadlock when nothing is buffered: {stuck}.")


def _check_complete(order: Order, topology: Topology, microbatches: int, training: bool) -> None:
    if len(order) != topology.ranks:
        raise ScheduleError(f"The order has actions for {len(order)} ranks, but there are {topology.ranks}.")
    kinds: defaultdict[tuple[int, int], list[Kind]] = defaultdict(list)
    for rank, actions in enumerate(order):
        stages = topology.stages_of(rank)
        for action in actions:
            if action.stage not in stages:
                raise ScheduleError(f"Rank {rank} is given {action}, but it holds stages {stages}.")
            if not 0 <= action.microbatch < microbatches:
                raise ScheduleError(f"Rank {rank} is given {action}, but there are {microbatches} microbatches.")
            kinds[action.stage, action.microbatch].append(action.kind)
    for stage in range(topology.stages):
        allowed = _TRAINING if training and stage >= topology.forward_only else _FORWARD_ONLY
        for microbatch in range(microbatches):
            if (found := kinds[stage, microbatch]) not in allowed:
                needed = " or ".join(f"[{' '.join(sequence)}]" for sequence in allowed)
                raise ScheduleError(
                    f"Stage {stage} executes [{' '.join(found)}] on microbatch {microbatch}, but needs {needed}."
                )
