"""A site's end of the link, which multiplexes the frames of all its ranks over one wire."""

import queue
import threading
from collections.abc import Iterable

from framework.errors import LinkError, LinkTimeout, PeerGone
from framework.link.frames import Frame, decode
from framework.link.wire import Wire

CONTROL = -1
"""The address of commands and their replies. Tensors are addressed to a pair of ranks."""

Lane = tuple[int, int]
"""A sender and a receiver. The frames of one lane arrive in the order in which they were sent."""

CONTROL_LANE: Lane = CONTROL, CONTROL
_BACKLOG_FRAMES = 10
"""The limit on frames that are queued and not yet received, in multiples of the largest frame."""
_FRAME_OVERHEAD_BYTES = 4096


class Gateway:
    """Numbers outgoing frames, and validates incoming ones and queues them by lane."""

    def __init__(self, wire: Wire, incoming: Iterable[Lane], peer: str) -> None:
        self.wire, self.peer = wire, peer
        self._inboxes: dict[Lane, queue.SimpleQueue[tuple[Frame, int] | LinkError]] = {
            lane: queue.SimpleQueue() for lane in (CONTROL_LANE, *incoming)
        }
        self._sending, self._counting = threading.Lock(), threading.Lock()
        self._sequence = self._bytes_sent = self._bytes_received = self._backlog = 0
        threading.Thread(target=self._route_incoming, name="link-gateway", daemon=True).start()

    @property
    def bytes(self) -> int:
        """The bytes sent and received so far."""
        return self._bytes_sent + self._bytes_received

    def send(self, frame: Frame, lane: Lane = CONTROL_LANE) -> None:
        with self._sending:
            data = frame.encode(sequence=self._sequence, sender=lane[0], receiver=lane[1])
            self._sequence += 1
            self._bytes_sent += len(data)
            self.wire.send(data)

    def receive(self, lane: Lane = CONTROL_LANE, *, no_timeout: bool = False) -> Frame:
        """Returns the lane's next frame. Time while the link is down does not count towards the timeout."""
        started = self.wire.uptime()
        while True:
            try:
                item = self._inboxes[lane].get(timeout=0.2)
                break
            except queue.Empty:
                if not no_timeout and self.wire.uptime() - started > self.wire.timeout_s:
                    raise LinkTimeout(
                        f"The {self.peer} sent nothing for {self.wire.timeout_s:g} s. If it is merely slow, raise "
                        "trainer.timeout_s."
                    ) from None
        if isinstance(item, LinkError):
            self._inboxes[lane].put(item)
            raise item
        self._count(-item[1])
        return item[0]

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
                if self._count(size := len(data) + _FRAME_OVERHEAD_BYTES) > _BACKLOG_FRAMES * self.wire.frame_bytes:
                    raise LinkError(
                        f"The {self.peer} has sent {self._backlog:,} bytes that nobody has asked for yet. If that is "
                        "meant to be, raise link.max_frame_mb."
                    )
                self._inboxes[lane].put((frame, size))
        except LinkError as error:
            self.wire.fail(failure := error)
        for inbox in self._inboxes.values():
            inbox.put(failure)

    def _count(self, size: int) -> int:
        with self._counting:
            self._backlog += size
            return self._backlog
