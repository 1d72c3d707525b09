"""The ranks' processes, as their launcher sees them."""

import atexit
import contextlib
import functools
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import time
from multiprocessing.connection import Connection

from framework.launch.lifeline import Abort, Beat, Failure, Stop
from framework.launch.process import Assignment, run_rank
from framework.launch.signals import handling_stops


@functools.cache
def warm_up() -> None:
    """Starts the server that imports torch and Megatron once, and forks every rank of every job."""
    multiprocessing.set_forkserver_preload(["framework.launch.preload"])
    # A signal often reaches the whole process group. These helpers leave it to the launcher.
    for helper in multiprocessing.resource_tracker, multiprocessing.forkserver:
        with handling_stops(signal.SIG_IGN):
            helper.ensure_running()
    # Left alone, the server would outlive us for as long as it takes to import or unload torch.
    server = multiprocessing.forkserver._forkserver._forkserver_pid  # type: ignore[attr-defined]
    atexit.register(_kill, server)


class Child:
    def __init__(self, assignment: Assignment) -> None:
        context = multiprocessing.get_context("forkserver")
        self.rank, (self.pipe, theirs) = assignment.rank, context.Pipe()
        handed = theirs, Connection(os.dup(1)), Connection(os.dup(2))
        self.process = context.Process(target=run_rank, args=(assignment, *handed), name=f"rank-{self.rank}")
        self.process.start()
        for connection in handed:
            connection.close()
        self.failure: Failure | None = None
        self.beat = Beat(None, None)
        self._heard = self._moved = time.monotonic()

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._heard

    @property
    def stuck_s(self) -> float:
        """For how long it has been at one line of code, without waiting for a peer."""
        return time.monotonic() - self._moved if self.beat.place else 0.0

    def listen(self) -> bool:
        """Takes in what it has said. Returns whether it is still running."""
        code = self.process.exitcode  # A rank reports before it exits, so look in the pipe after this.
        with contextlib.suppress(EOFError, OSError):
            while self.pipe.poll():
                message, self._heard = self.pipe.recv(), time.monotonic()
                if isinstance(message, Failure):
                    self.failure = self.failure or message
                elif message != self.beat:
                    self.beat, self._moved = message, self._heard
        if code and not self.failure:
            hint = " The machine may be out of memory." * (code == -signal.SIGKILL)
            how = f"exited with code {code}." if code > 0 else f"was killed by {signal.Signals(-code).name}.{hint}"
            self.failure = Failure(0.0, self.rank, how)
        return code is None

    def tell(self, message: Stop | Abort) -> None:
        with contextlib.suppress(OSError):
            self.pipe.send(message)


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
