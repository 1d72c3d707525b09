"""The link's delay and rate, as the edge measures them at the start and then learns them from its steps."""

import math
import time
from dataclasses import dataclass, replace

import torch

from framework.errors import LinkError
from framework.link.meter import LinkMeter
from framework.protocol.commands import Ping
from framework.trainer.command_client import CommandClient

_FIRST_PROBE_BYTES = 1 << 18
_LAST_PROBE_BYTES = 1 << 26
_PROBE_S = 0.25
_PROBE_ROUND_TRIPS = 8
"""A probe that has taken both of these has left TCP's slow start behind."""


@dataclass(frozen=True)
class LinkQuality:
    delay_s: float = 0.0
    """One way."""
    seconds_per_byte: float = 0.0
    clock_offset_s: float = 0.0
    """How far the cloud's clock is ahead of the edge's."""

    def updated(self, meter: LinkMeter) -> "LinkQuality":
        """With what the steps have shown so far."""
        learned = {"delay_s": meter.delay_s, "seconds_per_byte": meter.seconds_per_byte}
        return replace(self, **{name: value for name, value in learned.items() if value is not None})

    @property
    def mbit_per_s(self) -> float:
        return 8e-6 / self.seconds_per_byte if self.seconds_per_byte else math.inf


def measure_link(client: CommandClient, most_bytes: int = 0) -> LinkQuality:
    """Times the round trips of empty pings and of padded ones. The faster of two is the less disturbed.

    One small probe is enough to plan a first step. With `most_bytes`, probes grow until they show the full rate.
    """

    def ping(padding: int) -> tuple[float, float]:
        start = time.time()
        times = client.ask_cloud(Ping(tensors={"padding": torch.zeros(padding, dtype=torch.uint8)})).rows
        end = time.time()
        if len(times) != 1:
            raise LinkError("The reply to a ping is malformed: it does not hold one time.")
        return end - start, times[0] - (start + end) / 2

    empty, offset = min(ping(0) for _ in range(2))
    size = _FIRST_PROBE_BYTES
    while True:
        seconds = max(0.0, min(ping(size) for _ in range(2))[0] - empty)
        if seconds > max(_PROBE_S, _PROBE_ROUND_TRIPS * empty) or 4 * size > min(most_bytes, _LAST_PROBE_BYTES):
            return LinkQuality(empty / 2, seconds / size, offset)
        size *= 4
