import pytest

from framework.schedules import Action, Topology, Transfer
from framework.schedules.actions import parse_order
from framework.schedules.checker import ScheduleError, check, check_programs
from framework.schedules.programs import Receive, Send

TWO_RANKS = Topology((0, 1))


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (["F0.0 B0.0"], "actions for 1 ranks, but there are 2"),
        (["F0.0 B0.0", "F1.0"], r"Stage 1 executes \[F\] on microbatch 0"),
        (["F0.0 B0.0", "F1.0 I1.0"], r"Stage 1 executes \[F I\]"),
        (["F0.0 B0.0", "F1.0 W1.0 I1.0"], r"Stage 1 executes \[F W I\]"),
        (["F0.0 F0.0 B0.0", "F1.0 B1.0"], r"Stage 0 executes \[F F B\]"),
        (["F0.0 F1.0 B0.0", "B1.0"], r"Rank 0 is given F1.0, but it holds stages \[0\]"),
        (["F0.0 F0.1 B0.0", "F1.0 B1.0"], "F0.1, but there are 1 microbatches"),
    ],
)
def test_an_incomplete_order_is_refused(order, message):
    with pytest.raises(ScheduleError, match=message):
        check(parse_order(order), TWO_RANKS, 1)


def test_a_deadlock_names_who_waits_for_whom():
    order = parse_order(["F0.0 B0.0 F0.1 B0.1", "F1.0 F1.1 B1.0 B1.1"])
    with pytest.raises(ScheduleError, match=r"rank 0 waits at B0.0 for stage 1; rank 1 waits at F1.1 for stage 0"):
        check(order, TWO_RANKS, 2)


def test_receives_are_posted_in_the_senders_order_whatever_order_uses_them():
    sender, receiver = check(parse_order(["F0.0 F0.1 B0.0 B0.1", "F1.1 B1.1 F1.0 B1.0"]), TWO_RANKS, 2)
    transfers = [[step.transfer for step in program if not isinstance(step, Action)] for program in (sender, receiver)]
    assert transfers[0] == transfers[1]


def test_a_receive_is_posted_before_the_action_during_which_its_tensor_is_due():
    _, last = check(parse_order(["F0.0 F0.1 B0.0 B0.1", "F1.0 B1.0 F1.1 B1.1"]), TWO_RANKS, 2)
    assert last.index(Receive(Transfer(0, 1, 1))) < last.index(Action.parse("B1.0"))


def test_programs_that_need_a_buffer_are_refused():
    """Both ranks send and only then receive, as a naive 1F1B does. NCCL would hang."""
    up, down = Transfer(0, 1, 1), Transfer(1, 0, 0)
    check_programs([[Send(up), Receive(down)], [Receive(up), Send(down)]], TWO_RANKS)
    with pytest.raises(ScheduleError, match="when nothing is buffered"):
        check_programs([[Send(up), Receive(down)], [Send(down), Receive(up)]], TWO_RANKS)


def test_programs_that_need_tags_are_refused():
    first, second = Transfer(0, 1, 0), Transfer(0, 1, 1)
    with pytest.raises(ScheduleError):
        check_programs([[Send(first), Send(second)], [Receive(second), Receive(first)]], TWO_RANKS)
