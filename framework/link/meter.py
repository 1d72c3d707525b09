"""Measures the link's delay and rate from the traffic of the training steps."""

import statistics
import time
from collections import deque
from typing import NamedTuple

_REMEMBERED_STEPS = 3
"""The median of so many ignores a step in which the link was down, and follows a change within two."""


class Usage(NamedTuple):
    """The bytes of the tensors that have come in one direction, and the microseconds for which they took the link."""

    size: int = 0
    busy_us: int = 0


class LinkMeter:
    """Times the incoming frames, each of which says when it was sent.

    The sites' clocks need not agree. Each step begins with an echo on the idle link, whose transit is the delay plus
    the clocks' difference. What a tensor takes beyond that, or beyond the frame ahead of it, is the time for its bytes.
    """

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._last_arrival = 0
        self._usage = Usage()
        self._transit: int | None = None
        self._round_trips: deque[int] = deque(maxlen=_REMEMBERED_STEPS)
        self._byte_times: deque[float] = deque(maxlen=_REMEMBERED_STEPS)

    def now_us(self) -> int:
        return round((time.monotonic() - self._started) * 1e6)

    def note_tensor(self, sent_us: int, size: int) -> None:
        now = self.now_us()
        if self._transit is not None:
            busy = max(0, now - max(sent_us + self._transit, self._last_arrival))
            self._usage = Usage(self._usage.size + size, self._usage.busy_us + busy)
        self._last_arrival = now

    def note_echo(self, sent_us: int) -> Usage:
        """Returns the usage since the previous echo."""
        usage = self._usage
        self._usage = Usage()
        self._transit = self.now_us() - sent_us
        return usage

    def note_round_trip(self, began_us: int, *directions: Usage) -> None:
        self._round_trips.append(max(0, self.now_us() - began_us))
        if times := [usage.busy_us / usage.size for usage in directions if usage.size]:
            self._byte_times.append(max(times))

    @property
    def delay_s(self) -> float | None:
        """The one-way delay. Only the edge knows it, from its first step on."""
        return statistics.median_low(self._round_trips.copy()) / 2e6 if self._round_trips else None

    @property
    def seconds_per_byte(self) -> float | None:
        """The inverse of the slower direction's rate. Only the edge knows it, from its second step on."""
        return statistics.median_low(self._byte_times.copy()) / 1e6 if self._byte_times else None
