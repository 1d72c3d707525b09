"""A thread that works on tensors beside the one that computes, on a CUDA stream of its own."""

import queue
import threading
from collections.abc import Callable
from typing import Any

import torch

from framework.system.devices import SideStream

Outcome = queue.SimpleQueue[Any]
"""Gets what a task has returned or raised, once the device has done its work too."""


class Background:
    """Runs tasks in order. Unlike an executor's, its thread keeps no process alive, and is waited for in the caller."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.stream = SideStream(device)
        self._failure: Exception | None = None
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Any, Outcome]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)

    def submit(self, task: Callable[[], Any], after_queued_work: bool = True) -> Outcome:
        """Queues a task. With `after_queued_work`, its kernels wait for those that the default stream has by now."""
        if self._thread.ident is None:
            self._thread.start()
        outcome = Outcome()
        self._tasks.put((task, self.stream.mark() if after_queued_work else None, outcome))
        return outcome

    def check(self) -> None:
        """Raises the error of a task that has failed. No later task is run, and each has that error as its outcome."""
        returned(self._failure)

    def _serve(self) -> None:
        with torch.no_grad(), self.stream.current():
            while True:
                self._run(*self._tasks.get())

    def _run(self, task: Callable[[], Any], mark: Any, outcome: Outcome) -> None:
        try:
            self.check()
            self.stream.wait_for(mark)
            result = task()
            self.stream.synchronize()
        except Exception as error:
            self._failure = error
            result = error
        outcome.put(result)


def returned(outcome: Any) -> Any:
    """Returns the value that was taken from an `Outcome`, or raises it if it is an error."""
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
