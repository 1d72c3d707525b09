"""Reliable delivery of frames: in order and exactly once, across connections that break and are restored.

A frame travels in numbered fragments. A fragment is kept until the other end acknowledges it, and a new connection
starts by resending all that are kept.
"""

import enum
import queue
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from framework.errors import LinkError, Outage
from framework.settings import LinkSettings

FRAGMENT_BYTES = 1 << 20
HEADER = struct.Struct("<BQQQ")
"""The kind of message, the fragment's number, how many fragments its sender has received, and its frame's size."""
_FRAGMENTS_PER_ACK, _FRAMES_AHEAD = 8, 2
_MAX_UNACKED_FRAMES = 10


class _Kind(enum.IntEnum):
    ACK = 0
    FRAGMENT = 1
    END = 2


class Wire:
    """One end of the reliable stream. `send` never blocks; an emulated delay or rate holds frames at the sender."""

    def __init__(self, settings: LinkSettings, timeout_s: float, frame_bytes: int) -> None:
        self.timeout_s, self.frame_bytes = timeout_s, frame_bytes
        self._delay = settings.delay_ms / 1e3
        self._seconds_per_byte = 8 / (settings.mbit_per_s * 1e6) if settings.mbit_per_s else 0.0
        self._free_at = 0.0
        self.release: Callable[[], object] = lambda: None
        """Releases the port, if there is one."""

        self._changed = threading.Condition()
        self._kept: deque[tuple[float, _Kind, int, memoryview]] = deque()
        self._first_kept = self._received = self._acked = self._sent = self._unacked_bytes = 0
        self._partial, self._partial_size = bytearray(), 0
        self._frames: queue.Queue[bytes | LinkError | None] = queue.Queue()
        self._connection, self._down_since, self._down_s = 0, 0.0, 0.0
        self.is_up = self.has_been_up = self.is_closing = self.is_over = False
        self._peer_has_ended = False
        self.failure: LinkError | None = None

    def send(self, data: bytes) -> None:
        """Queues a frame. Frames wait for each other under the emulated rate, and overlap in the emulated delay."""
        with self._changed:
            self._free_at = max(self._free_at, time.monotonic()) + len(data) * self._seconds_per_byte
            for start in range(0, len(data), FRAGMENT_BYTES):
                fragment = memoryview(data)[start : start + FRAGMENT_BYTES]
                self._kept.append((self._free_at + self._delay, _Kind.FRAGMENT, len(data), fragment))
            self._changed.notify_all()

    def __iter__(self) -> Iterator[bytes]:
        """The incoming frames, until the other end closes. It raises if the wire fails."""
        while (item := self._frames.get()) is not None:
            if isinstance(item, LinkError):
                raise item
            yield item

    def uptime(self) -> float:
        """A clock that stands still while a connection is being restored."""
        with self._changed:
            return (time.monotonic() if self.is_up or not self.has_been_up else self._down_since) - self._down_s

    @property
    def down_s(self) -> float:
        """How long the current outage has lasted, or 0."""
        return time.monotonic() - self._down_since if self.has_been_up and not self.is_up else 0.0

    def give_up_if_down(self) -> None:
        if self.down_s:
            self.fail(Outage("The link is down, and this site was asked to stop."))

    def wait_until_up(self, seconds: float) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self.has_been_up or self.is_over, seconds)
        if self.failure and not self.has_been_up:
            raise self.failure
        return self.has_been_up

    def close(self) -> None:
        """Sends what is queued, and waits for the other site to hang up too."""
        with self._changed:
            self.is_closing = True
            self._kept.append((0.0, _Kind.END, 0, memoryview(b"")))
            self._changed.notify_all()

            def done() -> bool:
                delivered = not self._kept and self._acked == self._received
                return self.is_over or not self.has_been_up or (self._peer_has_ended and (delivered or not self.is_up))

            self._changed.wait_for(done, max(0.0, self._free_at - time.monotonic()) + 2 * self._delay + self.timeout_s)
        self.fail(LinkError("The link has closed."))
        self.release()

    def fail(self, error: LinkError) -> None:
        with self._changed:
            if not self.is_over:
                self.is_over, self.failure = True, error
                self._frames.put(error)
                self._changed.notify_all()

    # The rest is for the transport.

    def connect(self) -> int:
        """Returns the number of a new connection, which ends the one before."""
        with self._changed:
            self._connection += 1
            self._changed.notify_all()
            return self._connection

    def disconnect(self, connection: int) -> None:
        with self._changed:
            if connection == self._connection:
                self._connection += 1
                if self.is_up:
                    self.is_up, self._down_since = False, time.monotonic()
                    threading.Thread(target=self._await_reconnect, name="link-outage", daemon=True).start()
                self._changed.notify_all()

    def outgoing(self, connection: int) -> Iterator[bytes]:
        """Yields the messages to send on `connection`, until it is replaced or the wire ends."""
        yield HEADER.pack(_Kind.ACK, 0, self._received, 0)  # tells the other end that it is connected
        number = 0
        while True:
            with self._changed:
                if self.is_over or connection != self._connection:
                    return
                number = max(number, self._first_kept)
                waiting = self._kept[number - self._first_kept] if number < self._first_kept + len(self._kept) else None
                if waiting and waiting[0] <= time.monotonic():
                    _, kind, size, fragment = waiting
                    if number == self._sent:
                        self._sent, self._unacked_bytes = number + 1, self._unacked_bytes + len(fragment)
                    if self._unacked_bytes > _MAX_UNACKED_FRAMES * self.frame_bytes:
                        self.fail(LinkError("The other site does not acknowledge the frames that it receives."))
                    message, number = HEADER.pack(kind, number, self._received, size) + fragment, number + 1
                elif self._received - self._acked >= (1 if self._peer_has_ended else _FRAGMENTS_PER_ACK):
                    message = HEADER.pack(_Kind.ACK, 0, self._received, 0)
                else:
                    self._changed.wait(waiting[0] - time.monotonic() if waiting else None)
                    continue
                self._acked = self._received
                self._changed.notify_all()
            yield message

    def arrive(self, connection: int, message: bytes) -> None:
        with self._changed:
            if connection != self._connection or self.is_over:
                return
            if not self.is_up:
                self._down_s += time.monotonic() - self._down_since if self.has_been_up else 0.0
                self.is_up = self.has_been_up = True
            try:
                self._process(message)
            except LinkError as error:
                self.fail(error)
            self._changed.notify_all()
        while self._frames.qsize() > _FRAMES_AHEAD and not self.is_over:  # gRPC's flow control holds back the rest.
            time.sleep(0.001)

    def _process(self, message: bytes) -> None:
        if len(message) < HEADER.size or message[0] not in set(_Kind):
            raise LinkError(f"A message of {len(message)} bytes is malformed.")
        kind, number, ack, size = HEADER.unpack_from(message)
        if ack > self._sent or (kind != _Kind.ACK and number > self._received):
            raise LinkError(f"Fragment {number} is out of order: {self._received} is due, and it acknowledges {ack}.")
        while self._first_kept < ack:
            self._unacked_bytes -= len(self._kept.popleft()[3])
            self._first_kept += 1
        if kind == _Kind.ACK or number < self._received:
            return
        self._received += 1
        if kind == _Kind.END:
            self._peer_has_ended = True
            self._frames.put(None)
            return
        if size > self.frame_bytes:
            raise LinkError(
                f"A frame of {size:,} bytes is over the limit of {self.frame_bytes:,}. If it is meant to be, raise "
                "link.max_frame_mb or take more microbatches."
            )
        self._partial_size = self._partial_size if self._partial else size
        self._partial += memoryview(message)[HEADER.size :]
        if size != self._partial_size or len(self._partial) > size:
            raise LinkError(f"Fragment {number} is malformed: it does not fit a frame of {self._partial_size:,} bytes.")
        if len(self._partial) == size:
            self._frames.put(bytes(self._partial))
            self._partial.clear()

    def _await_reconnect(self) -> None:
        with self._changed:
            since = self._down_since
            if not self._changed.wait_for(
                lambda: self.is_up or self.is_over or self._down_since != since, self.timeout_s
            ):
                self.fail(Outage(f"The link has been down for {self.timeout_s:g} s, which is trainer.timeout_s."))
