"""Measures the link from the edge, for the planner."""

import time
from dataclasses import dataclass

import torch

from framework.errors import LinkError
from framework.protocol.commands import Ping
from framework.trainer.command_client import CommandClient

_PROBE_BYTES = 1 << 18


@dataclass(frozen=True)
class LinkQuality:
    delay_s: float = 0.0
    """One way."""
    seconds_per_byte: float = 0.0
    clock_offset_s: float = 0.0
    """How far the cloud's clock is ahead of the edge's."""


def measure_link(client: CommandClient) -> LinkQuality:
    """Times the round trips of empty pings and of padded ones. The faster of two is the less disturbed."""

    def ping(padding: int) -> tuple[float, float]:
        start = time.time()
        times = client.ask_cloud(Ping(tensors={"padding": torch.zeros(padding, dtype=torch.uint8)})).rows
        end = time.time()
        if len(times) != 1:
            raise LinkError("The reply to a ping is malformed: it does not hold one time.")
        return end - start, times[0] - (start + end) / 2

    empty, offset = min(ping(0) for _ in range(2))
    padded, _ = min(ping(_PROBE_BYTES) for _ in range(2))
    return LinkQuality(empty / 2, max(0.0, padded - empty) / _PROBE_BYTES, offset)
