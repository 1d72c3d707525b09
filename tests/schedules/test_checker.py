import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from framework import UserError
from framework.schedules import Action, Kind, Topology, Transfer
from framework.schedules.actions import parse_order
from framework.schedules.checker import check
from framework.schedules.programs import Receive, Send
from tests.schedules.deadlock import deadlocks

TWO_RANKS = Topology((0, 1))


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (["F0.0 B0.0"], r"1 ranks.* 2"),
        (["F0.0 B0.0", "F1.0"], r"Stage 1 .*\[F\] .*microbatch 0"),
        (["F0.0 B0.0", "F1.0 I1.0"], r"Stage 1 .*\[F I\]"),
        (["F0.0 B0.0", "F1.0 W1.0 I1.0"], r"Stage 1 .*\[F W I\]"),
        (["F0.0 F0.0 B0.0", "F1.0 B1.0"], r"Stage 0 .*\[F F B\]"),
        (["F0.0 F1.0 B0.0", "B1.0"], r"Rank 0 .*F1.0.*\[0\]"),
        (["F0.0 F0.1 B0.0", "F1.0 B1.0"], "F0.1.* 1 microbatch"),
    ],
)
def test_an_incomplete_order_is_refused(order, message):
    with pytest.raises(UserError, match=message):
        check(parse_order(order), TWO_RANKS, 1)


def test_a_deadlock_names_who_waits_for_whom():
    order = parse_order(["F0.0 B0.0 F0.1 B0.1", "F1.0 F1.1 B1.0 B1.1"])
    with pytest.raises(UserError, match=r"rank 0 .*B0.0 .*stage 1.*rank 1 .*F1.1 .*stage 0"):
        check(order, TWO_RANKS, 2)


def test_receives_are_posted_in_the_senders_order_whatever_order_uses_them():
    sender, receiver = check(parse_order(["F0.0 F0.1 B0.0 B0.1", "F1.1 B1.1 F1.0 B1.0"]), TWO_RANKS, 2)
    transfers = [[step.transfer for step in program if not isinstance(step, Action)] for program in (sender, receiver)]
    assert transfers[0] == transfers[1]


def test_a_receive_is_posted_before_the_action_during_which_its_tensor_is_due():
    _, last = check(parse_order(["F0.0 F0.1 B0.0 B0.1", "F1.0 B1.0 F1.1 B1.1"]), TWO_RANKS, 2)
    assert last.index(Receive(Transfer(0, 1, 1))) < last.index(Action.parse("B1.0"))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 2), min_size=2, max_size=6), st.integers(1, 4), st.randoms())
def test_any_order_that_passes_the_check_is_safe_under_nccl(stage_ranks, microbatches, random):
    """It stands for the schedules that users write."""
    topology = Topology(tuple(stage_ranks))
    stages = range(topology.stages)
    passes = [(Kind.FORWARD, stage) for stage in stages] + [(Kind.BACKWARD, stage) for stage in reversed(stages)]
    remaining = [iter(passes) for _ in range(microbatches)]
    turns = list(range(microbatches)) * len(passes)
    random.shuffle(turns)
    order = [[] for _ in range(topology.ranks)]
    for microbatch in turns:
        kind, stage = next(remaining[microbatch])
        order[stage_ranks[stage]].append(Action(kind, stage, microbatch))
    assert not deadlocks(check(order, topology, microbatches), topology)


def test_programs_that_need_a_buffer_deadlock():
    """Both ranks send and only then receive, as a naive 1F1B does. NCCL would hang."""
    up = Transfer(0, 1, 1)
    down = Transfer(1, 0, 0)
    assert not deadlocks([[Send(up), Receive(down)], [Receive(up), Send(down)]], TWO_RANKS)
    assert deadlocks([[Send(up), Receive(down)], [Send(down), Receive(up)]], TWO_RANKS)


def test_programs_that_need_tags_deadlock():
    first = Transfer(0, 1, 0)
    second = Transfer(0, 1, 1)
    assert deadlocks([[Send(first), Send(second)], [Receive(second), Receive(first)]], TWO_RANKS)
