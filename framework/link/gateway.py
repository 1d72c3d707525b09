"""A site's end of the link, which multiplexes the frames of all its ranks over one wire."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable
from typing import Annotated, TypeVar

from pydantic import Field

from framework.errors import LinkError, LinkTimeout, PeerGone
from framework.link.frames import Frame, decode, validated
from framework.link.meter import LinkMeter, Usage
from framework.link.wire import Wire

T = TypeVar("T")

CONTROL = -1
"""The address of commands and their replies. Tensors are addressed to a pair of ranks."""

Lane = tuple[int, int]
"""A sender and a receiver. The frames of one lane arrive in the order in which they were sent."""

CONTROL_LANE: Lane = CONTROL, CONTROL
_BACKLOG_FRAMES = 10
"""The limit on frames that are queued and not yet received, in multiples of the largest frame."""
_FRAME_OVERHEAD_BYTES = 4096
_ECHO = "echo"
_Number = Annotated[int, Field(ge=0, lt=1 << 63)]


class Gateway:
    """Numbers outgoing frames, and validates incoming ones and queues them by lane."""

    def __init__(self, wire: Wire, incoming: Iterable[Lane], peer: str) -> None:
        self.wire = wire
        self.peer = peer
        self.edge_name = ""
        """On a cloud, the name of the edge's certificate, if that is an added one."""
        self.meter = LinkMeter()
        self._inboxes: dict[Lane, queue.SimpleQueue[tuple[Frame, int] | LinkError]] = {
            lane: queue.SimpleQueue() for lane in (CONTROL_LANE, *incoming)
        }
        self._bytes_sent = 0
        self._bytes_received = 0
        self._sequence = 0
        self._backlog = 0
        self._sending = threading.Lock()
        self._counting = threading.Lock()
        threading.Thread(target=self._route_incoming, name="link-gateway", daemon=True).start()

    @property
    def bytes(self) -> int:
        """The bytes sent and received so far."""
        return self._bytes_sent + self._bytes_received

    def send(self, frame: Frame, lane: Lane = CONTROL_LANE) -> None:
        with self._sending:
            pieces = frame.encode(sequence=self._sequence, sender=lane[0], receiver=lane[1], sent=self.meter.now_us())
            self._sequence += 1
            self._bytes_sent += sum(map(len, pieces))
            self.wire.send(*pieces)

    def send_echo(self) -> None:
        """Starts a round trip for the `meter`. The edge calls it while the link is idle."""
        self.send(Frame(_ECHO))

    def receive(self, lane: Lane = CONTROL_LANE, *, no_timeout: bool = False) -> Frame:
        """Returns the lane's next frame."""
        item = self.wait_for(self._inboxes[lane], lambda: None, no_timeout=no_timeout)
        if isinstance(item, LinkError):
            self._inboxes[lane].put(item)
            raise item
        frame, size = item
        with self._counting:
            self._backlog -= size
        return frame

    def wait_for(self, inbox: "queue.SimpleQueue[T]", check: Callable[[], None], *, no_timeout: bool = False) -> T:
        """Returns the next item of a queue, and calls `check` meanwhile. Time while the link is down is no timeout."""
        started = self.wire.uptime()
        while True:
            with contextlib.suppress(queue.Empty):
                return inbox.get(timeout=0.2)
            check()
            if not no_timeout and self.wire.uptime() - started > self.wire.timeout_s:
                raise LinkTimeout(
                    f"The {self.peer} sent nothing for {self.wire.timeout_s:g} s. If it is only slow, raise "
                    "trainer.timeout_s."
                )

    def close(self) -> None:
        self.wire.close()

    def _route_incoming(self) -> None:
        failure: LinkError = PeerGone(f"The {self.peer} has closed the link.")
        try:
            for sequence, data in enumerate(self.wire):
                self._bytes_received += len(data)
                frame, envelope = decode(data)
                if envelope.get("sequence") != sequence:
                    raise LinkError(f"Frame {envelope.get('sequence')} came in place of frame {sequence}.")
                lane = envelope.get("sender", 0), envelope.get("receiver", 0)
                if lane not in self._inboxes:
                    raise LinkError(f"Frame {sequence} is from rank {lane[0]} to {lane[1]}, which are not neighbors.")
                sent = validated(_Number, envelope.get("sent", 0), f"The time of frame {sequence}")
                if frame.kind == _ECHO:
                    self._handle_echo(frame, sent)
                    continue
                if lane != CONTROL_LANE:
                    self.meter.note_tensor(sent, len(data))
                size = len(data) + _FRAME_OVERHEAD_BYTES
                with self._counting:
                    self._backlog += size
                if self._backlog > _BACKLOG_FRAMES * self.wire.frame_bytes:
                    raise LinkError(
                        f"The {self.peer} has sent {self._backlog:,} bytes that no rank has read yet. If that is "
                        "intended, raise link.max_frame_mb."
                    )
                self._inboxes[lane].put((frame, size))
        except LinkError as error:
            failure = error
            self.wire.fail(error)
        for inbox in self._inboxes.values():
            inbox.put(failure)

    def _handle_echo(self, frame: Frame, sent_us: int) -> None:
        usage = self.meter.note_echo(sent_us)
        if self.peer == "edge":
            self.send(Frame(_ECHO, {"numbers": [sent_us, *usage]}))
        else:
            began_us, *theirs = validated(tuple[_Number, _Number, _Number], frame.fields.get("numbers"), "An echo")
            self.meter.note_round_trip(began_us, usage, Usage(*theirs))
