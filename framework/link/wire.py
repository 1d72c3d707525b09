"""Reliable delivery of frames: in order and exactly once, across connections that break and are restored.

A frame travels in numbered fragments, each on whichever of a connection's streams is free. A fragment is kept until the
other end acknowledges it, and a new connection resends those that the other end still lacks.
"""

import enum
import queue
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from framework.config.settings import LinkSettings
from framework.errors import LinkError, Outage

FRAGMENT_BYTES = 1 << 20
LONG_FRAGMENT_BYTES = 1 << 22
"""For a low latency, where each message's overhead limits the rate. On a slow link it would delay the keep-alives."""
HEADER = struct.Struct("<BQQQ")
"""The kind of message, the fragment's number, how many fragments its sender has received, and its frame's size.

It must never change, so that two different releases can still exchange their protocol numbers.
"""
WINDOW = 256
"""The most fragments that are sent and not acknowledged: enough for 1 GB/s over a round trip of a quarter second."""
RECONNECT_S = 5.0
"""Within this time, an edge that is alive and can get through has restored a broken connection."""
_FRAGMENTS_PER_ACK = 8
_FRAMES_AHEAD = 2
_REPORT_OUTAGE_AFTER_S = 1.0


class _Kind(enum.IntEnum):
    ACK = 0
    FRAGMENT = 1
    END = 2


class _Fragment(NamedTuple):
    due: float
    kind: _Kind
    frame_size: int
    pieces: Sequence[memoryview]


class Wire:
    """One end of the reliable stream. `send` never blocks; an emulated delay or rate holds frames at the sender."""

    def __init__(self, settings: LinkSettings, timeout_s: float, frame_bytes: int, pins: bool = False) -> None:
        """With `pins`, hidden states arrive in pinned memory, from which a GPU can copy them."""
        self.timeout_s = timeout_s
        self.frame_bytes = frame_bytes
        self.fragment_bytes = FRAGMENT_BYTES
        self._pinned_bytes = settings.max_frame_mb * 1e6 if pins else 0
        self._delay = settings.delay_ms / 1e3
        self._seconds_per_byte = 8 / (settings.mbit_per_s * 1e6) if settings.mbit_per_s else 0.0
        self._free_at = 0.0  # when the emulated link has sent all that is queued
        self.release: Callable[[], object] = lambda: None
        """Releases the port, if there is one."""
        self.report: Callable[[str], object] = lambda news: None
        """Gets a message when the link goes down, and when it is back."""

        lock = threading.RLock()
        self._changed = threading.Condition(lock)
        self._sendable = threading.Condition(lock)

        # Sending. Fragments are numbered from 0.
        self._kept: deque[_Fragment] = deque()  # those that are not acknowledged yet
        self._first_kept = 0
        self._next = 0  # the next to send on this connection
        self._sent = 0  # how many have been sent at least once

        # Receiving
        self._received = 0
        self._acked = 0
        self._early: dict[int, bytes] = {}  # messages that have overtaken earlier ones on other streams
        self._partial: Tensor | None = None  # the frame that is being assembled
        self._filled = 0
        self._frames: queue.Queue[Tensor | LinkError | None] = queue.Queue()
        self._peer_has_ended = False
        self.carried_bytes = 0  # those that have arrived at either end

        # The connection
        self._connection = 0
        self._answered_connection = -1
        self._down_since = 0.0
        self._total_down_s = 0.0
        self.is_up = False
        self.has_been_up = False
        self.is_closing = False
        self.failure: LinkError | None = None

    def send(self, *pieces: bytes | memoryview) -> None:
        """Queues a frame uncopied. Frames wait for each other under the emulated rate, and overlap in the delay."""
        size = sum(map(len, pieces))
        with self._changed:
            self._free_at = max(self._free_at, time.monotonic()) + size * self._seconds_per_byte
            due = self._free_at + self._delay
            self._kept += (_Fragment(due, _Kind.FRAGMENT, size, own) for own in _cut(pieces, self.fragment_bytes))
            self._sendable.notify()

    def __iter__(self) -> Iterator[Tensor]:
        """The bytes of the incoming frames, until the other end closes. It raises if the wire fails."""
        while (item := self._frames.get()) is not None:
            if isinstance(item, LinkError):
                raise item
            yield item

    def uptime(self) -> float:
        """A clock that stands still while a connection is being restored."""
        with self._changed:
            is_down = self.has_been_up and not self.is_up
            return (self._down_since if is_down else time.monotonic()) - self._total_down_s

    @property
    def is_over(self) -> bool:
        """Whether the wire has failed or closed."""
        return self.failure is not None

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
        """Sends what is queued, and waits for the other site to close too."""
        with self._changed:
            self.is_closing = True
            self._kept.append(_Fragment(0.0, _Kind.END, 0, ()))
            self._notify_all()

            def is_settled() -> bool:
                is_delivered = not self._kept and self._acked == self._received
                return self.is_over or not self.has_been_up or (self._peer_has_ended and is_delivered)

            patience_s = max(0.0, self._free_at - time.monotonic()) + 2 * self._delay + self.timeout_s
            self._changed.wait_for(lambda: is_settled() or (self._peer_has_ended and not self.is_up), patience_s)
            if self._kept:  # The other site has either left, or lost our goodbye with the connection and waits for it.
                self._changed.wait_for(is_settled, RECONNECT_S)
        self.fail(LinkError("The link has closed."))
        self.release()

    def fail(self, error: LinkError) -> None:
        with self._changed:
            if not self.is_over:
                self.failure = error
                self._frames.put(error)
                self._notify_all()

    # The rest is for the transport.

    def connect(self) -> int:
        """Returns the number of a new connection, which ends the one before."""
        with self._changed:
            self._connection += 1
            self._next = self._first_kept
            self._notify_all()
            return self._connection

    def disconnect(self, connection: int) -> None:
        with self._changed:
            if connection == self._connection:
                self._connection += 1
                if self.is_up:
                    self._down_since = time.monotonic()
                    self.is_up = False
                    threading.Thread(target=self._await_reconnect, name="link-outage", daemon=True).start()
                self._notify_all()

    def outgoing(self, connection: int) -> Iterator[bytes]:
        """Yields the messages to send on one stream of `connection`, until that is replaced or the wire ends."""
        yield HEADER.pack(_Kind.ACK, 0, self._received, 0)  # tells the other end that it is connected
        while pieces := self._next_message(connection):
            yield b"".join(pieces)

    def arrive(self, connection: int, message: bytes) -> None:
        with self._changed:
            if connection != self._connection or self.is_over:
                return
            self._answered_connection = connection
            if not self.is_up:
                self._total_down_s += self.down_s
                self.is_up = True
                self.has_been_up = True
            try:
                self._process(message)
            except LinkError as error:
                self.fail(error)
            self._changed.notify_all()
            if self._owes_ack or self._waiting():
                self._sendable.notify()
        while self._frames.qsize() > _FRAMES_AHEAD and not self.is_over:  # gRPC's flow control holds back the rest.
            time.sleep(0.001)

    def _notify_all(self) -> None:
        self._changed.notify_all()
        self._sendable.notify_all()

    @property
    def _owes_ack(self) -> bool:
        return self._received - self._acked >= (1 if self._peer_has_ended else _FRAGMENTS_PER_ACK)

    def _waiting(self) -> _Fragment | None:
        """The next fragment to send, if the window has room for it."""
        if self._answered_connection != self._connection:  # Until then, it is not known what the last one delivered.
            return None
        self._next = max(self._next, self._first_kept)
        index = self._next - self._first_kept
        return self._kept[index] if index < min(len(self._kept), WINDOW) else None

    def _next_message(self, connection: int) -> list[bytes | memoryview] | None:
        """Waits for the next message, and returns its pieces. Only one idle stream is woken, and it wakes the next."""
        with self._changed:
            while not self.is_over and connection == self._connection:
                fragment = self._waiting()
                if fragment and fragment.due <= time.monotonic():
                    header = HEADER.pack(fragment.kind, self._next, self._received, fragment.frame_size)
                    pieces: list[bytes | memoryview] = [header, *fragment.pieces]
                    self._next += 1
                    self._sent = max(self._sent, self._next)
                elif self._owes_ack:
                    pieces = [HEADER.pack(_Kind.ACK, 0, self._received, 0)]
                else:
                    self._sendable.wait(fragment.due - time.monotonic() if fragment else None)
                    continue
                self._acked = self._received
                self._changed.notify_all()
                if self._waiting():
                    self._sendable.notify()
                return pieces
        return None

    def _process(self, message: bytes) -> None:
        if len(message) < HEADER.size or message[0] not in set(_Kind):
            raise LinkError(f"A message of {len(message)} bytes is malformed.")
        kind, number, ack, _ = HEADER.unpack_from(message)
        if ack > self._sent or (kind != _Kind.ACK and number >= self._received + WINDOW):
            raise LinkError(f"Fragment {number} is out of order: {self._received} is due, and it acknowledges {ack}.")
        while self._first_kept < ack:
            self.carried_bytes += sum(map(len, self._kept.popleft().pieces))
            self._first_kept += 1
        if kind != _Kind.ACK and number >= self._received:
            self._early[number] = message
            self.carried_bytes += len(message)
        while self._received in self._early:
            self._assemble(self._early.pop(self._received))
            self._received += 1

    def _assemble(self, message: bytes) -> None:
        """Copies the fragment that is due into its frame."""
        kind, number, _, size = HEADER.unpack_from(message)
        content = memoryview(message)[HEADER.size :]
        if kind == _Kind.END:
            self._peer_has_ended = True
            self._frames.put(None)
            return
        if size > self.frame_bytes:
            raise LinkError(
                f"A frame of {size:,} bytes is over the limit of {self.frame_bytes:,}. If that is intended, raise "
                "link.max_frame_mb or use more microbatches."
            )
        if self._partial is None:
            self._partial = torch.empty(size, dtype=torch.uint8, pin_memory=size < self._pinned_bytes)
            self._filled = 0
        end = self._filled + len(content)
        if size != len(self._partial) or end > size:
            raise LinkError(f"Fragment {number} is malformed: it does not fit a frame of {len(self._partial):,} bytes.")
        self._partial.numpy()[self._filled : end] = content
        self._filled = end
        if end == size:
            self._frames.put(self._partial)
            self._partial = None

    def _await_reconnect(self) -> None:
        def ends_within(seconds: float) -> bool:
            with self._changed:
                return self._changed.wait_for(lambda: self.is_up or self.is_over or self._down_since != since, seconds)

        since = self._down_since
        if ends_within(_REPORT_OUTAGE_AFTER_S) or (self.is_closing and self._peer_has_ended):
            return
        self.report(f"The link is down. This site waits for it for {self.timeout_s:g} s.")
        if not ends_within(self.timeout_s - _REPORT_OUTAGE_AFTER_S):
            self.fail(Outage(f"The link has been down for {self.timeout_s:g} s, which is trainer.timeout_s."))
        elif not self.is_over:
            self.report(f"The link is back, after {time.monotonic() - since:.0f} s.")


def _cut(pieces: Sequence[bytes | memoryview], fragment_bytes: int) -> Iterator[list[memoryview]]:
    """Cuts the bytes of all the pieces into fragments."""
    fragment = []
    room = fragment_bytes
    for piece in (memoryview(each) for each in pieces):
        while piece:
            fragment.append(piece[:room])
            piece = piece[room:]
            room -= len(fragment[-1])
            if not room:
                yield fragment
                fragment = []
                room = fragment_bytes
    if fragment:
        yield fragment
