"""The launcher's signal handling: the first signal asks the run to save and stop, and a second can end it at once."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from framework.errors import Terminated
from framework.launch.cluster.scheduler import under_submitit, under_torchrun

_WARNINGS = signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
"""A closed terminal, and a scheduler's warnings. They may come twice, and never mean that the run is not to save."""
_DUPLICATE_S = 0.05
"""Programs such as `timeout` signal a process and then its group, which is one request and not two."""


class StopRequest:
    """Records the stop signals, and raises if the user insists."""

    def __init__(self) -> None:
        self.signal: str | None = None
        self._time = 0.0
        self._received: set[int] = set()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Handles the stop signals within the block, and then passes warning signals on to the program's own handlers.

        That is how submitit gets to requeue the job, once the run has saved.
        """
        try:
            with handling_stops(self._handle):
                yield
        finally:
            for number in self._received.intersection(_WARNINGS):
                if callable(signal.getsignal(number)):
                    signal.raise_signal(number)

    def _handle(self, number: int, frame: object) -> None:
        """A scheduler sends several signals for one preemption, and kills by itself if the run takes too long."""
        self._received.add(number)
        is_insistent = number not in _WARNINGS and not under_torchrun() and not under_submitit()
        if self.signal is None:
            self.signal = signal.Signals(number).name
            self._time = time.monotonic()
        elif is_insistent and time.monotonic() - self._time > _DUPLICATE_S:
            raise KeyboardInterrupt if number == signal.SIGINT else Terminated


@contextlib.contextmanager
def handling_stops(handler: Callable[[int, Any], None] | signal.Handlers) -> Iterator[None]:
    """Installs `handler` for the stop signals within the block. Under `nohup`, SIGHUP stays ignored."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Only the main thread may handle signals.
        return
    numbers = {signal.SIGINT, signal.SIGTERM, *_WARNINGS}
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        numbers.remove(signal.SIGHUP)
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, restored in previous.items():
            signal.signal(number, restored)
