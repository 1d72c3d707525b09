"""Starts the ranks on this machine, and ends them all as soon as one fails."""

import atexit
import contextlib
import functools
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from framework.errors import RunFailed, Terminated
from framework.launch.process import Assignment, Failure, run_rank
from framework.trainer.job import Job

_GRACE_S = 8.0
"""How long the leader gets to close its callbacks, after a failure."""


@dataclass
class _Child:
    label: str
    process: BaseProcess
    pipe: Connection
    """Brings the rank's `Failure`. If the launcher dies, the rank sees the pipe close and ends too."""
    failure: Failure | None = None

    def has_failed(self) -> bool:
        code = self.process.exitcode  # A rank reports before it exits, so look in the pipe after this.
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll():
                self.failure = self.pipe.recv()
        if code and not self.failure:
            hint = " The machine may be out of memory." * (code == -signal.SIGKILL)
            how = f"exited with code {code}." if code > 0 else f"was killed by {signal.Signals(-code).name}.{hint}"
            self.failure = Failure(0.0, how)
        return self.failure is not None


@functools.cache
def warm_up() -> None:
    """Starts the server that imports torch and Megatron once, and forks every rank of every job."""
    multiprocessing.set_forkserver_preload(["framework.launch.preload"])
    multiprocessing.resource_tracker.ensure_running()
    # Ctrl-C reaches the whole process group. The server and its forks leave it to the launcher.
    with _handling(signal.SIGINT, signal.SIG_IGN):
        multiprocessing.forkserver.ensure_running()
    # Left alone, the server would outlive us for as long as it takes to import or unload torch.
    server = multiprocessing.forkserver._forkserver._forkserver_pid  # type: ignore[attr-defined]
    atexit.register(_kill, server)


def supervise(job: Job) -> None:
    """Returns when all ranks have ended well. In any case, none is left when it ends."""
    context = multiprocessing.get_context("forkserver")
    children: list[_Child] = []
    with tempfile.TemporaryDirectory(prefix="horseshoe-") as meeting, _handling(signal.SIGTERM, _interrupt):
        try:
            for rank in range(len(job.ranks.seats)):
                ours, theirs = context.Pipe()
                assignment = Assignment(rank, job.ranks, None if rank else job, Path(meeting), dict(os.environ))
                process = context.Process(target=run_rank, args=(assignment, theirs), name=f"rank-{rank}")
                process.start()
                theirs.close()
                children.append(_Child(job.ranks.placement.label(rank), process, ours))
            _watch(children)
        finally:
            _end(children)


def _watch(children: Sequence[_Child]) -> None:
    while True:
        running = [child for child in children if child.process.exitcode is None]
        if any(child.has_failed() for child in children):
            time.sleep(0.2)  # The death of a rank can be reported just after its neighbours' complaints about it.
            failures = [(child.failure, child.label) for child in children if child.has_failed() and child.failure]
            cause, culprit = min(failures, key=lambda pair: pair[0].time)
            raise RunFailed(f"{culprit.capitalize()} {cause.description}", cause.traceback)
        if not running:
            return
        wait([child.process.sentinel for child in running])


def _end(children: Sequence[_Child]) -> None:
    """A second Ctrl-C cuts the grace short."""
    try:
        for child in children:
            child.process.terminate()
        deadline = time.monotonic() + _GRACE_S
        for child in children:
            child.process.join(max(0.0, deadline - time.monotonic()))
    finally:
        for child in children:
            child.process.kill()
        for child in children:
            child.process.join()
            child.pipe.close()


def _interrupt(number: int, frame: object) -> None:
    raise Terminated


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


@contextlib.contextmanager
def _handling(number: int, handler: Callable[[int, Any], None] | signal.Handlers) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # Only the main thread may handle signals.
        return
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)
