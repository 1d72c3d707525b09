"""Both ends of a real gRPC link, in one process."""

import threading
import time

import pytest
import torch

from framework.errors import LinkError
from framework.link.frames import Frame, decode
from framework.link.gateway import Gateway
from framework.link.handshake import greet
from framework.link.wire import Wire
from framework.pipeline.channels import LinkChannel
from framework.schedules import Transfer
from framework.settings import LinkSettings

FAST = LinkSettings(0, None)


@pytest.fixture
def connect():
    wires = []

    def make(settings=FAST, before_dialling=lambda address: None):
        edge, cloud = Wire(settings), Wire(settings)
        address = cloud.listen("secret")
        before_dialling(address)
        edge.dial(address, "secret", timeout_s=20)
        wires.extend([edge, cloud])
        return edge, cloud

    yield make
    closers = [threading.Thread(target=wire.close) for wire in wires]
    for closer in closers:
        closer.start()
    for closer in closers:
        closer.join()


def test_a_frame_comes_back_as_it_was_sent():
    tensors = {"a": torch.randn(3, 2).T, "empty": torch.zeros(0, dtype=torch.uint8)}
    frame, envelope = decode(Frame("kind", {"lengths": [[1, 2]]}, tensors).encode(sequence=7))
    assert (frame.kind, frame.fields, envelope) == ("kind", {"lengths": [[1, 2]]}, {"sequence": 7})
    torch.testing.assert_close(frame.tensors, tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    "data", [b"", b"\x80\x04K\x01.", b"\xff" * 64, Frame("x", {}, {"a": torch.ones(4)}).encode()[:-1]]
)
def test_a_malformed_frame_is_an_error(data):
    with pytest.raises(LinkError, match="malformed"):
        decode(data)


def test_messages_queue_for_the_rate_and_overlap_in_the_delay():
    wire = Wire(LinkSettings(delay_ms=60_000, mbit_per_s=8))
    before = time.monotonic()
    for _ in range(3):
        wire.send(bytes(10_000_000))  # ten seconds on the wire
    after, due = time.monotonic(), [wire._outgoing.get()[0] for _ in range(3)]
    assert before + 70 <= due[0] <= after + 70
    assert [due[1] - due[0], due[2] - due[1]] == pytest.approx([10, 10])


def test_nothing_arrives_before_it_is_due(connect):
    edge, cloud = connect(LinkSettings(delay_ms=150, mbit_per_s=8))
    sent = time.monotonic()
    edge.send(bytes(100_000))
    assert len(next(iter(cloud))) == 100_000
    assert time.monotonic() - sent >= 0.25


def test_a_caller_without_the_secret_is_turned_away(connect):
    def stranger(address):
        wire = Wire(FAST)
        wire.dial(address, "guess", timeout_s=20)
        wire.send(b"stranger")
        assert list(wire) == []
        wire.close()

    edge, cloud = connect(before_dialling=stranger)
    edge.send(b"edge")
    assert next(iter(cloud)) == b"edge"


def test_a_frame_out_of_sequence_is_an_error(connect):
    edge, cloud = connect()
    edge.send(Frame("step").encode(sequence=1, sender=-1, receiver=-1))
    with pytest.raises(LinkError, match="Frame 1 came in place of frame 0"):
        Gateway(cloud, [], "edge", timeout_s=20).receive()


def test_the_handshake_names_a_difference(connect):
    edge, cloud = (Gateway(wire, [], "peer", timeout_s=20) for wire in connect())
    cloud.send(Frame("hello", {"protocol": 1, "layers": [2, 4, 2]}))
    with pytest.raises(LinkError, match=r"layers is \[1, 6, 1\] here and \[2, 4, 2\] there"):
        greet(edge, {"layers": [1, 6, 1]})


@pytest.mark.parametrize(
    ("step", "microbatch", "tensor"),
    [(1, 0, torch.ones(3, 5)), (1, 0, torch.ones(3, 4).double()), (2, 0, torch.ones(3, 4)), (1, 1, torch.ones(3, 4))],
)
def test_a_tensor_that_is_not_the_one_due_is_refused(connect, step, microbatch, tensor):
    edge, cloud = (
        LinkChannel(Gateway(wire, [(0, 1)], "peer", 20), (0, 1), 0, torch.device("cpu"), torch.float32)
        for wire in connect()
    )
    edge.send(step, Transfer(0, 1, microbatch), tensor)
    with pytest.raises(LinkError, match="in place of"):
        cloud.receive(1, Transfer(0, 1, 0), (3, 4))()
