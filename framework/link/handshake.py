"""The first words on a link: the sites compare what they must agree on, and the edge measures the link."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from framework.errors import Refused
from framework.link.frames import Frame, validated
from framework.link.gateway import Gateway

PROTOCOL = 2
_PROBE_BYTES = 1 << 18


@dataclass(frozen=True)
class LinkQuality:
    delay_s: float = 0.0
    """One way."""
    seconds_per_byte: float = 0.0
    clock_offset_s: float = 0.0
    """How far the cloud's clock is ahead of the edge's."""


def greet(gateway: Gateway, terms: Mapping[str, Any]) -> dict[str, Any]:
    """Both sites call it, each with its own `terms`, which are plain JSON. Returns the other's."""
    gateway.send(Frame("hello", {"protocol": PROTOCOL, **terms}))
    theirs = gateway.receive().fields
    compare(gateway, {"protocol": PROTOCOL}, {"protocol": theirs.pop("protocol", None)})
    return theirs


def compare(gateway: Gateway, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    ours = json.loads(json.dumps(ours))
    if different := [key for key in {**ours, **theirs} if theirs.get(key) != ours.get(key)]:
        gateway.close()  # so that the other site gets our terms, and can say the same
        details = "; ".join(
            f"{key:.80} is {ours.get(key)} here and {theirs.get(key)!s:.80} there" for key in different[:6]
        )
        raise Refused(f"The edge and the cloud disagree: {details}.")


def measure(gateway: Gateway) -> LinkQuality:
    """Times the round trips of empty pings and of padded ones. The faster of two is the less disturbed."""

    def ping(padding: int) -> tuple[float, float]:
        start = time.time()
        gateway.send(Frame("ping", {}, {"padding": torch.zeros(padding, dtype=torch.uint8)}))
        their_time = validated(float, gateway.receive().fields.get("time"), "The reply to a ping")
        end = time.time()
        return end - start, their_time - (start + end) / 2

    empty, offset = min(ping(0) for _ in range(2))
    padded, _ = min(ping(_PROBE_BYTES) for _ in range(2))
    return LinkQuality(empty / 2, max(0.0, padded - empty) / _PROBE_BYTES, offset)


def answer_ping() -> Frame:
    return Frame("pong", {"time": time.time()})
