"""A site's end of the link. It numbers what goes out, and sorts what comes in by the rank that it is for."""

import queue
import threading
from collections.abc import Iterable

from framework.errors import LinkError
from framework.link.frames import Frame, decode
from framework.link.wire import Wire

CONTROL = -1
"""The address of commands and their replies. Tensors are addressed to a pair of ranks."""

Lane = tuple[int, int]
"""A sender and a receiver. The frames of one lane arrive in the order in which they were sent."""

CONTROL_LANE: Lane = CONTROL, CONTROL


class Gateway:
    def __init__(self, wire: Wire, incoming: Iterable[Lane], peer: str, timeout_s: float) -> None:
        self._wire, self._peer, self._timeout_s = wire, peer, timeout_s
        self._inboxes: dict[Lane, queue.SimpleQueue[Frame | LinkError]] = {
            lane: queue.SimpleQueue() for lane in (CONTROL_LANE, *incoming)
        }
        self._sending = threading.Lock()
        self._sequence = self._bytes_sent = self._bytes_received = 0
        threading.Thread(target=self._sort, name="link-gateway", daemon=True).start()

    @property
    def bytes(self) -> int:
        """In both directions, so far."""
        return self._bytes_sent + self._bytes_received

    def send(self, frame: Frame, lane: Lane = CONTROL_LANE) -> None:
        with self._sending:
            data = frame.encode(sequence=self._sequence, sender=lane[0], receiver=lane[1])
            self._sequence += 1
            self._bytes_sent += len(data)
            self._wire.send(data)

    def receive(self, lane: Lane = CONTROL_LANE, *, patient: bool = False) -> Frame:
        """A `patient` receive waits for as long as the link stands."""
        try:
            item = self._inboxes[lane].get(timeout=None if patient else self._timeout_s)
        except queue.Empty:
            raise LinkError(
                f"The {self._peer} sent nothing for {self._timeout_s:g} s. If it is merely slow, raise "
                "trainer.timeout_s."
            ) from None
        if isinstance(item, LinkError):
            self._inboxes[lane].put(item)
            raise item
        return item

    def close(self) -> None:
        self._wire.close()

    def _sort(self) -> None:
        failure = LinkError(f"The link to the {self._peer} has closed.")
        try:
            for sequence, data in enumerate(self._wire):
                self._bytes_received += len(data)
                frame, envelope = decode(data)
                if envelope.get("sequence") != sequence:
                    raise LinkError(f"Frame {envelope.get('sequence')} came in place of frame {sequence}.")
                lane = envelope.get("sender", 0), envelope.get("receiver", 0)
                if lane not in self._inboxes:
                    raise LinkError(f"Frame {sequence} is from rank {lane[0]} to {lane[1]}, which are no neighbours.")
                self._inboxes[lane].put(frame)
        except LinkError as error:
            failure = error
        for inbox in self._inboxes.values():
            inbox.put(failure)
