"""Times a rank's actions and waits."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from framework.schedules.spans import Span
from framework.system.devices import synchronize


class SpanTimer:
    """Records spans of a rank's time. On a GPU it uses CUDA events, so that the host does not wait."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank = rank
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._marks: list[tuple[str, Any, Any]] = []

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        start = self._mark()
        yield
        self._marks.append((name, start, self._mark()))

    def spans(self) -> list[Span]:
        """Returns the spans so far, on this machine's wall clock. Only this method synchronizes the device."""
        last = self._mark()
        synchronize(self._device)
        now = time.time()

        def wall_time(mark: Any) -> float:
            return now - (mark.elapsed_time(last) / 1e3 if self._on_gpu else last - mark)

        return [Span(self._rank, name, wall_time(start), wall_time(end)) for name, start, end in self._marks]

    def _mark(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
