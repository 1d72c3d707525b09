"""Checks that an order does all the work of a step, and that it does not deadlock."""

from collections import defaultdict

from framework.errors import UserError
from framework.schedules.actions import Action, Kind, Order, Topology
from framework.schedules.programs import Program, place_transfers

_TRAINING = ([Kind.FORWARD, Kind.BACKWARD], [Kind.FORWARD, Kind.INPUT_GRADIENT, Kind.WEIGHT_GRADIENT])
_FORWARD_ONLY = ([Kind.FORWARD],)


def check(order: Order, topology: Topology, microbatches: int, *, training: bool = True) -> list[Program]:
    """Returns the programs that execute `order`, or raises a `UserError` that names the faulty action."""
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
        raise UserError(f"The order deadlocks: {'; '.join(stuck)}.")
    return programs


def _check_complete(order: Order, topology: Topology, microbatches: int, training: bool) -> None:
    if len(order) != topology.ranks:
        raise UserError(f"The order has actions for {len(order)} ranks, but there are {topology.ranks}.")
    kinds: defaultdict[tuple[int, int], list[Kind]] = defaultdict(list)
    for rank, actions in enumerate(order):
        stages = topology.stages_of(rank)
        for action in actions:
            if action.stage not in stages:
                raise UserError(f"Rank {rank} is given {action}, but it holds stages {stages}.")
            if not 0 <= action.microbatch < microbatches:
                raise UserError(f"Rank {rank} is given {action}, but there are {microbatches} microbatches.")
            kinds[action.stage, action.microbatch].append(action.kind)
    for stage in range(topology.stages):
        allowed = _TRAINING if training and stage >= topology.forward_only else _FORWARD_ONLY
        for microbatch in range(microbatches):
            if (found := kinds[stage, microbatch]) not in allowed:
                needed = " or ".join(f"[{' '.join(sequence)}]" for sequence in allowed)
                raise UserError(
                    f"Stage {stage} executes [{' '.join(found)}] on microbatch {microbatch}, but needs {needed}."
                )
