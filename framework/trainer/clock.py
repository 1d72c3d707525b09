"""Times the steps of a run by the wall clock."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class StepClock:
    """A stopwatch whose laps are steps. They add up to all the time for which it was not paused.

    A GPU applies an update while the host goes on. That time counts towards the next step.
    """

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self._synchronize = synchronize
        self._started = time.perf_counter()

    def lap(self) -> float:
        """The seconds since the last call."""
        started = self._started
        self._started = time.perf_counter()
        return self._started - started

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the clock, for evaluating, generating or saving. An update that is under way still counts."""
        self._synchronize()
        so_far = time.perf_counter() - self._started
        try:
            yield
        finally:
            self._started = time.perf_counter() - so_far
