"""The launcher's signal handling: the first signal asks the run to save and stop, and the second ends it at once."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from framework.errors import Terminated
from framework.launch.launcher_group import under_torchrun

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
_DUPLICATE_S = 0.05
"""`timeout` and its like signal a process and then its group, which is one request and not two."""


class StopRequest:
    """Records the first stop signal, and raises on the second."""

    def __init__(self) -> None:
        self.signal: str | None = None
        self._time = 0.0

    def handle(self, number: int, frame: object) -> None:
        """Under torchrun, repeats are ignored: it forwards signals that Slurm sends us too, and kills by itself."""
        if self.signal is None:
            self.signal, self._time = signal.Signals(number).name, time.monotonic()
        elif time.monotonic() - self._time > _DUPLICATE_S and not under_torchrun():
            raise KeyboardInterrupt if number == signal.SIGINT else Terminated


@contextlib.contextmanager
def handling_stops(handler: Callable[[int, Any], None] | signal.Handlers) -> Iterator[None]:
    """Installs `handler` for the stop signals within the block."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Only the main thread may handle signals.
        return
    previous = {number: signal.signal(number, handler) for number in _STOP_SIGNALS}
    try:
        yield
    finally:
        for number, restored in previous.items():
            signal.signal(number, restored)
