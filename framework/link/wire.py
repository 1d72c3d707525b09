"""Carries frames of bytes both ways, in order and each once, over connections that come and go.

A frame travels in numbered pieces. A piece is kept until the other end has counted it, and a new connection
starts by sending again all that are kept.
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

PIECE_BYTES = 1 << 20
HEADER = struct.Struct("<BQQQ")
"""The kind of message, the piece's number, how many pieces its sender has received, and the size of its frame."""
_PIECES_A_RECEIPT, _FRAMES_AHEAD = 8, 2
_UNRECEIPTED_FRAMES = 10


class _Kind(enum.IntEnum):
    RECEIPT = 0
    PIECE = 1
    END = 2


class Wire:
    """`send` never blocks. With a delay or a rate, each frame leaves when it would have arrived."""

    def __init__(self, settings: LinkSettings, timeout_s: float, frame_bytes: int) -> None:
        self.timeout_s, self.frame_bytes = timeout_s, frame_bytes
        self._delay = settings.delay_ms / 1e3
        self._seconds_per_byte = 8 / (settings.mbit_per_s * 1e6) if settings.mbit_per_s else 0.0
        self._free_at = 0.0
        self.release: Callable[[], object] = lambda: None
        """Lets go of the port, if there is one."""

        self._changed = threading.Condition()
        self._kept: deque[tuple[float, _Kind, int, memoryview]] = deque()
        self._first_kept = self._received = self._receipted = self._sent = self._unreceipted = 0
        self._partial, self._partial_size = bytearray(), 0
        self._frames: queue.Queue[bytes | LinkError | None] = queue.Queue()
        self._connection, self._down_since, self._down_s = 0, 0.0, 0.0
        self.is_up = self.has_been_up = self.is_closing = self.is_over = False
        self._peer_has_ended = False
        self.failure: LinkError | None = None

    def send(self, data: bytes) -> None:
        """Frames queue for the wire's rate, but not for its delay: they overlap in flight."""
        with self._changed:
            self._free_at = max(self._free_at, time.monotonic()) + len(data) * self._seconds_per_byte
            pieces = (memoryview(data)[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES))
            self._kept.extend((self._free_at + self._delay, _Kind.PIECE, len(data), piece) for piece in pieces)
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
        """For how long it has been down now."""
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
                delivered = not self._kept and self._receipted == self._received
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

    # The rest is for whoever makes the connections.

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
                    threading.Thread(target=self._await_return, name="link-outage", daemon=True).start()
                self._changed.notify_all()

    def departures(self, connection: int) -> Iterator[bytes]:
        yield HEADER.pack(_Kind.RECEIPT, 0, self._received, 0)  # tells the other end that it is connected
        number = 0
        while True:
            with self._changed:
                if self.is_over or connection != self._connection:
                    return
                number = max(number, self._first_kept)
                waiting = self._kept[number - self._first_kept] if number < self._first_kept + len(self._kept) else None
                if waiting and waiting[0] <= time.monotonic():
                    _, kind, size, piece = waiting
                    if number == self._sent:
                        self._sent, self._unreceipted = number + 1, self._unreceipted + len(piece)
                    if self._unreceipted > _UNRECEIPTED_FRAMES * self.frame_bytes:
                        self.fail(LinkError("The other site takes frames and does not count them."))
                    message, number = HEADER.pack(kind, number, self._received, size) + piece, number + 1
                elif self._received - self._receipted >= (1 if self._peer_has_ended else _PIECES_A_RECEIPT):
                    message = HEADER.pack(_Kind.RECEIPT, 0, self._received, 0)
                else:
                    self._changed.wait(waiting[0] - time.monotonic() if waiting else None)
                    continue
                self._receipted = self._received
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
                self._take(message)
            except LinkError as error:
                self.fail(error)
            self._changed.notify_all()
        while self._frames.qsize() > _FRAMES_AHEAD and not self.is_over:  # gRPC's flow control holds back the rest.
            time.sleep(0.001)

    def _take(self, message: bytes) -> None:
        if len(message) < HEADER.size or message[0] not in set(_Kind):
            raise LinkError(f"A message of {len(message)} bytes is malformed.")
        kind, number, receipt, size = HEADER.unpack_from(message)
        if receipt > self._sent or (kind != _Kind.RECEIPT and number > self._received):
            raise LinkError(
                f"Piece {number} is out of order: {self._received} is due, and it counts {receipt} of ours."
            )
        while self._first_kept < receipt:
            self._unreceipted -= len(self._kept.popleft()[3])
            self._first_kept += 1
        if kind == _Kind.RECEIPT or number < self._received:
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
            raise LinkError(f"Piece {number} is malformed: it does not fit a frame of {self._partial_size:,} bytes.")
        if len(self._partial) == size:
            self._frames.put(bytes(self._partial))
            self._partial.clear()

    def _await_return(self) -> None:
        with self._changed:
            since = self._down_since
            if not self._changed.wait_for(
                lambda: self.is_up or self.is_over or self._down_since != since, self.timeout_s
            ):
                self.fail(Outage(f"The link has been down for {self.timeout_s:g} s, which is trainer.timeout_s."))
