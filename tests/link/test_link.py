"""Both ends of a real gRPC link, in one process."""

import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import pytest
import torch

from framework.config.composition import compose, read_settings, resolve
from framework.errors import LinkError, Outage, PeerGone, Refused
from framework.link import certificates
from framework.link.addresses import Access
from framework.link.client import LinkClient
from framework.link.codecs import Plain
from framework.link.frames import Frame
from framework.link.gateway import Gateway
from framework.link.handshake import PROTOCOL, greet
from framework.link.meter import LinkMeter
from framework.link.noise import Noise
from framework.link.server import LinkServer
from framework.link.wire import FRAGMENT_BYTES, Wire
from framework.pipeline.link_channels import LinkChannel, LinkEncoding
from framework.schedules import Transfer
from tests.helpers import wait_until
from tests.link.forward import Forward

FAST = read_settings(resolve(compose())).link
LIMIT = 4 << 20


def next_frame(wire):
    return bytes(next(iter(wire)).numpy())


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
    def make(settings=FAST, timeout_s=20, delay_s=0.0, **width):
        edge, cloud = wire(settings, timeout_s), wire(settings, timeout_s)
        make.forward = Forward(int(LinkServer(cloud, Access("127.0.0.1:0")).address.rpartition(":")[2]))
        make.forward.delay_s = delay_s
        LinkClient(edge, Access(f"127.0.0.1:{make.forward.port}", **width), "session")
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


@pytest.mark.parametrize("streams", [1, 4])
def test_every_frame_arrives_once_and_in_order_however_often_the_connection_breaks(connect, streams):
    (edge, cloud), draw = connect(streams=streams), random.Random(0)
    connect.forward.cut_every = 5 << 20
    frames = [draw.randbytes(draw.choice([1, 999, 1 << 20, 2_500_000])) for _ in range(30)]
    for frame in frames:
        edge.send(frame[:7], frame[7:])
        cloud.send(frame[::-1])
    with ThreadPoolExecutor() as readers:
        up, down = readers.map(lambda side: [next_frame(side) for _ in frames], (cloud, edge))
    assert up == frames == [frame[::-1] for frame in down]
    # No connection carries more than 5 MiB each way, so some must have been opened anew.
    assert connect.forward.connections >= sum(map(len, frames)) // (5 << 20) > streams


@pytest.mark.parametrize("order", [1, -1], ids=["edge first", "cloud first"])
def test_a_goodbye_that_is_lost_is_sent_again(connect, order):
    first, second = connect()[::order]
    with ThreadPoolExecutor() as threads:
        closing = [threads.submit(first.close)]
        assert list(second) == []
        connect.forward.cut_every = 1
        closing.append(threads.submit(second.close))
        wait_until(lambda: not second.is_up)
        connect.forward.cut_every = None
        assert list(first) == []  # It raises if `first` gives up waiting.
    assert [each.result() for each in closing] == [None, None]


def test_a_large_frame_is_spread_over_the_streams_and_may_be_longer_than_the_window(connect, monkeypatch):
    monkeypatch.setattr("framework.link.wire.FRAGMENT_BYTES", 1000)
    (edge, cloud), frame = connect(streams=3), random.Random(0).randbytes(LIMIT)
    wait_until(lambda: connect.forward.connections == 3)
    for _ in range(2):
        edge.send(frame)
        assert next_frame(cloud) == frame
    assert sum(size > LIMIT / 100 for size in connect.forward.carried) == 3


def test_further_streams_wait_until_the_link_has_shown_its_rate(connect, monkeypatch):
    monkeypatch.setattr("framework.link.client._RATE_WINDOW_S", 1000)  # So 4 MB suffice, however long they take.
    edge, cloud = connect(streams=3, widen_at=4000, delay_s=0.002)
    assert edge.fragment_bytes == cloud.fragment_bytes == FRAGMENT_BYTES
    for size, connections in (1000, 1), (LIMIT, 3):
        for _ in range(5):
            cloud.send(bytes(size))
            assert len(next_frame(edge)) == size
        wait_until(lambda wanted=connections: connect.forward.connections >= wanted)
        assert connect.forward.connections == connections


def test_a_low_latency_takes_long_fragments_and_a_stream_for_every_two_cores(connect, monkeypatch):
    monkeypatch.setattr("framework.link.client._SHORT_TRIP_S", 10)  # however busy this machine is
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(4))
    (edge, cloud), frame = connect(streams=3, widen_at=1), random.Random(0).randbytes(LIMIT)
    for sender, receiver in (edge, cloud), (cloud, edge):
        sender.send(frame)
        assert next_frame(receiver) == frame and receiver._received == 1
    wait_until(lambda: connect.forward.connections >= 2)
    assert connect.forward.connections == 2


def test_a_connection_that_dies_in_silence_is_replaced_and_a_long_outage_ends_both_sides(connect):
    edge, cloud = connect(timeout_s=4)
    news, connect.forward.swallowing = [], True
    edge.report = news.append
    edge.send(b"lost at first")
    wait_until(lambda: news)
    connect.forward.swallowing = False
    assert next_frame(cloud) == b"lost at first"
    connect.forward.swallowing = True
    for side in edge, cloud:
        with pytest.raises(Outage, match=r"4 s.*trainer\.timeout_s"):
            list(side)
    assert [line[:16] for line in news] == ["The link is down", "The link is back", "The link is down"]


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
        assert "link.certs" in str(rejected(foreign))
        assert "secret" in str(rejected(ours, secret="guess"))
        assert isinstance(rejected(ours, abandon=True), PeerGone)

    try_everything()
    LinkClient(edge, Access(address, ours, "secret"), "session")
    assert edge.wait_until_up(20) and cloud.wait_until_up(20)
    try_everything()
    assert "serves another edge" in str(rejected(ours))
    edge.send(b"still here")
    assert next_frame(cloud) == b"still here"


def test_an_expired_certificate_is_refused_by_tls_itself(wire):
    edges, clouds = certificates.issue(days=-0.01)
    LinkClient(
        edge := wire(), Access(LinkServer(cloud := wire(), Access("127.0.0.1:0", clouds)).address, edges), "session"
    )
    with pytest.raises(Refused, match=r"link\.certs"):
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
    edge.send(*Frame("step").encode(sequence=1, sender=-1, receiver=-1))
    with pytest.raises(LinkError, match="Frame 1 came in place of frame 0"):
        Gateway(cloud, [], "edge").receive()


def test_an_oversized_frame_is_refused_at_its_first_fragment(connect):
    edge, cloud = connect()
    edge.send(bytes(LIMIT + 1))
    with pytest.raises(LinkError, match=r"4,194,305 .*link\.max_frame_mb"):
        Gateway(cloud, [], "edge").receive()
    assert cloud._partial is None


def test_a_flood_of_valid_frames_is_cut_off(connect):
    edge, cloud = (Gateway(wire, [(0, 1)], "peer") for wire in connect())
    for _ in range(20):
        edge.send(Frame("hidden", {}, {"values": torch.zeros(1_000_000)}), (0, 1))
    with pytest.raises(LinkError, match=r"link\.max_frame_mb"):
        cloud.receive()
    assert cloud.bytes < 11 * LIMIT


def test_another_protocol_is_named(connect):
    edge, cloud = (Gateway(wire, [], "peer") for wire in connect())
    cloud.send(Frame("hello", {"protocol": 1}))
    threading.Thread(target=cloud.close).start()
    with pytest.raises(Refused, match=f"{PROTOCOL} here and 1 there"):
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


class Faulty(Plain):
    def encode(self, tensor):
        raise ArithmeticError(threading.current_thread().name)


def test_a_codecs_error_on_its_own_thread_reaches_the_rank_that_waits_for_the_answer(connect):
    link_encoding = LinkEncoding(torch.device("cpu"), torch.float32, Faulty(), Noise())
    gateway = Gateway(connect()[0], [(1, 0)], "cloud")
    there, back = (LinkChannel(gateway, lane, 0, link_encoding) for lane in ((0, 1), (1, 0)))
    there.send(1, Transfer(0, 1, 0), torch.ones(3, 4))
    with pytest.raises(ArithmeticError, match="link-sender"):
        back.receive(1, Transfer(1, 2, 0), (3, 4))()


def test_the_meter_follows_the_delay_and_the_slower_directions_rate():
    """On clocks that this test sets, and that are 7 s apart."""
    edge, cloud, now = LinkMeter(), LinkMeter(), [0]
    edge.now_us, cloud.now_us = lambda: now[0], lambda: now[0] + 7_000_000

    def step(delay_us, us_a_byte_up, us_a_byte_down):
        began, now[0] = now[0], now[0] + delay_us
        theirs, answered, now[0] = cloud.note_echo(began), cloud.now_us(), now[0] + delay_us
        edge.note_round_trip(began, edge.note_echo(answered), theirs)
        for sender, receiver, us_a_byte in (edge, cloud, us_a_byte_up), (cloud, edge, us_a_byte_down):
            now[0] += 123_456  # The link is idle, and then two frames are sent at once.
            sent, now[0] = sender.now_us(), now[0] + delay_us
            for size in 1000, 3000:
                now[0] += size * us_a_byte
                receiver.note_tensor(sent, size)
        return edge.delay_s, edge.seconds_per_byte

    assert [step(20_000, 5, 2) for _ in range(3)] == [(0.02, None), (0.02, 5e-6), (0.02, 5e-6)]
    assert [step(9_000_000, 900, 2), step(20_000, 5, 2), step(20_000, 5, 2)] == [(0.02, 5e-6)] * 3
    assert [step(50_000, 5, 8) for _ in range(3)][-1] == (0.05, 8e-6)
