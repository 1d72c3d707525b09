"""Times what a rank does, without making the host wait for a GPU."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from framework.schedules.spans import Span


class Stopwatch:
    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank, self._on_gpu = rank, device.type == "cuda"
        if self._on_gpu:
            torch.cuda.synchronize()
        self._epoch, self._origin = time.time(), self._mark()
        self._marks: list[tuple[str, Any, Any]] = []

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        start = self._mark()
        yield
        self._marks.append((name, start, self._mark()))

    def spans(self) -> list[Span]:
        """By this machine's wall clock."""
        if self._on_gpu:
            torch.cuda.synchronize()
        return [Span(self._rank, name, self._time(start), self._time(end)) for name, start, end in self._marks]

    def _mark(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _time(self, mark: Any) -> float:
        return self._epoch + (self._origin.elapsed_time(mark) / 1e3 if self._on_gpu else mark - self._origin)
