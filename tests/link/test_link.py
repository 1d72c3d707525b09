"""Both ends of a real gRPC link, in one process."""

import itertools
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import pytest
import torch

from framework.errors import LinkError, Outage, PeerGone, Refused
from framework.launch.config import compose, read_settings, resolve
from framework.link import certificates
from framework.link.codecs import Plain
from framework.link.frames import Frame
from framework.link.gateway import Gateway
from framework.link.handshake import greet
from framework.link.noise import Noise
from framework.link.transport import Access, LinkClient, LinkServer
from framework.link.wire import Wire
from framework.pipeline.channels import LinkChannel, LinkEncoding
from framework.schedules import Transfer
from tests.helpers import wait_until
from tests.link.forward import Forward

FAST = read_settings(resolve(compose())).link
LIMIT = 4 << 20


@pytest.fixture
def wire():
    wires = []

    def make(settings=FAST, timeout_s=20):
        wires.append(Wire(settings, timeout_s, LIMIT))
        return wires[-1]

    yield make
    for made in wires:
        made.fail(LinkError("The test is over."))
        threading.Thread(target=made.release).start()


@pytest.fixture
def connect(wire):
    def make(settings=FAST, timeout_s=20):
        edge, cloud = wire(settings, timeout_s), wire(settings, timeout_s)
        make.forward = Forward(int(LinkServer(cloud, Access("127.0.0.1:0")).address.rpartition(":")[2]))
        LinkClient(edge, Access(f"127.0.0.1:{make.forward.port}"), "session")
        assert edge.wait_until_up(20) and cloud.wait_until_up(20)
        return edge, cloud

    return make


def test_frames_queue_for_the_rate_and_overlap_in_the_delay(wire):
    slow, before = wire(replace(FAST, delay_ms=60_000, mbit_per_s=0.8)), time.monotonic()
    for _ in range(3):
        slow.send(bytes(1_000_000))  # ten seconds on the wire
    after, due = time.monotonic(), [fragment[0] for fragment in slow._kept]
    assert before + 70 <= due[0] <= after + 70
    assert [due[1] - due[0], due[2] - due[1]] == pytest.approx([10, 10])


def test_nothing_arrives_before_it_is_due(connect):
    edge, cloud = connect(replace(FAST, delay_ms=150, mbit_per_s=8))
    sent = time.monotonic()
    edge.send(bytes(100_000))
    assert len(next(iter(cloud))) == 100_000
    assert time.monotonic() - sent >= 0.25


def test_every_frame_arrives_once_and_in_order_however_often_the_connection_breaks(connect):
    (edge, cloud), draw = connect(), random.Random(0)
    connect.forward.cut_every = 5 << 20
    frames = [draw.randbytes(draw.choice([1, 999, 1 << 20, 2_500_000])) for _ in range(30)]
    for frame in frames:
        edge.send(frame)
        cloud.send(frame[::-1])
    with ThreadPoolExecutor() as readers:
        up, down = readers.map(lambda side: list(itertools.islice(side, len(frames))), (cloud, edge))
    assert up == frames == [frame[::-1] for frame in down]
    assert connect.forward.connections > 4


def test_a_connection_that_dies_in_silence_is_replaced_and_a_long_outage_ends_both_sides(connect):
    edge, cloud = connect(timeout_s=4)
    connect.forward.swallowing = True
    edge.send(b"lost at first")
    wait_until(lambda: not edge.is_up)
    connect.forward.swallowing = False
    assert next(iter(cloud)) == b"lost at first"
    connect.forward.swallowing = True
    for side in edge, cloud:
        with pytest.raises(Outage, match="down for 4 s"):
            list(side)


def test_a_rejected_client_does_not_disturb_the_edge(wire):
    (ours, clouds), (foreign, _) = certificates.issue(days=1), certificates.issue(days=1)
    cloud, edge = wire(), wire()
    address = LinkServer(cloud, Access("127.0.0.1:0", clouds, "secret")).address

    def rejected(credentials, secret="secret", session="stranger", abandon=False):
        dialer = LinkClient(stranger := wire(), Access(address, credentials, secret), session, abandon)
        wait_until(lambda: dialer.last_error or stranger.has_been_up)
        time.sleep(0.05)
        assert not stranger.has_been_up
        stranger.fail(LinkError("no reason given"))
        return stranger.failure

    def try_everything():
        with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as raw:
            raw.sendall(b"GET / HTTP/1.0\r\n\r\n")
        rejected(None)
        rejected(clouds)
        rejected(replace(foreign, authority=ours.authority))
        assert "no certificate that goes with" in str(rejected(foreign))
        assert "not the one that was invited" in str(rejected(ours, secret="guess"))
        assert isinstance(rejected(ours, abandon=True), PeerGone)

    try_everything()
    LinkClient(edge, Access(address, ours, "secret"), "session")
    assert edge.wait_until_up(20) and cloud.wait_until_up(20)
    try_everything()
    assert "serves another edge" in str(rejected(ours))
    edge.send(b"still here")
    assert next(iter(cloud)) == b"still here"


def test_an_expired_certificate_is_refused_by_tls_itself(wire):
    edges, clouds = certificates.issue(days=-0.01)
    LinkClient(
        edge := wire(), Access(LinkServer(cloud := wire(), Access("127.0.0.1:0", clouds)).address, edges), "session"
    )
    with pytest.raises(Refused, match="no certificate that goes with"):
        edge.wait_until_up(20)
    assert not cloud.has_been_up


def test_the_cloud_rejects_an_edge_whose_certificate_has_expired(wire, monkeypatch):
    lives = iter([1, -0.01, 1])  # of the authority, the edge and the cloud
    monkeypatch.setattr(certificates, "timedelta", lambda days: timedelta(next(lives)))
    edges, clouds = certificates.issue(days=1)
    address = LinkServer(cloud := wire(), Access("127.0.0.1:0", clouds)).address
    dialer = LinkClient(wire(), Access(address, edges), "session")
    wait_until(lambda: dialer.last_error or cloud.has_been_up)
    assert not cloud.has_been_up


def test_a_frame_out_of_sequence_is_an_error(connect):
    edge, cloud = connect()
    edge.send(Frame("step").encode(sequence=1, sender=-1, receiver=-1))
    with pytest.raises(LinkError, match="Frame 1 came in place of frame 0"):
        Gateway(cloud, [], "edge").receive()


def test_an_oversized_frame_is_refused_at_its_first_fragment(connect):
    edge, cloud = connect()
    edge.send(bytes(LIMIT + 1))
    with pytest.raises(LinkError, match="4,194,305 bytes is over the limit"):
        Gateway(cloud, [], "edge").receive()
    assert not cloud._partial


def test_a_flood_of_valid_frames_is_cut_off(connect):
    edge, cloud = (Gateway(wire, [(0, 1)], "peer") for wire in connect())
    for _ in range(20):
        edge.send(Frame("hidden", {}, {"values": torch.zeros(1_000_000)}), (0, 1))
    with pytest.raises(LinkError, match="that nobody has asked for"):
        cloud.receive()
    assert cloud.bytes < 11 * LIMIT


def test_another_protocol_is_named(connect):
    edge, cloud = (Gateway(wire, [], "peer") for wire in connect())
    cloud.send(Frame("hello", {"protocol": 1}))
    threading.Thread(target=cloud.close).start()
    with pytest.raises(Refused, match="protocol is 2 here and 1 there"):
        greet(edge, {})


@pytest.mark.parametrize(
    ("step", "microbatch", "tensor"),
    [(1, 0, torch.ones(3, 5)), (1, 0, torch.ones(3, 4).double()), (2, 0, torch.ones(3, 4)), (1, 1, torch.ones(3, 4))],
)
def test_a_tensor_that_is_not_the_one_due_is_refused(connect, step, microbatch, tensor):
    link_encoding = LinkEncoding(torch.device("cpu"), torch.float32, Plain(), Noise())
    edge, cloud = (LinkChannel(Gateway(wire, [(0, 1)], "peer"), (0, 1), 0, link_encoding) for wire in connect())
    edge.send(step, Transfer(0, 1, microbatch), tensor)
    with pytest.raises(LinkError, match="in place of"):
        cloud.receive(1, Transfer(0, 1, 0), (3, 4))()
