"""Starts the ranks on this machine, and ends them all as soon as one fails."""

import atexit
import contextlib
import functools
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from framework.errors import RunFailed, Terminated
from framework.launch.crew import Crew
from framework.launch.process import Assignment, Failure, run_rank
from framework.trainer.job import Job, RankJob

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


def supervise(ranks: RankJob, job: Job | None, crew: Crew) -> None:
    """Returns when all ranks have ended well. In any case, none of ours is left when it ends."""
    context = multiprocessing.get_context("forkserver")
    children: list[_Child] = []
    with crew.meeting(ranks.settings.trainer.timeout_s) as rendezvous, _handling(signal.SIGTERM, _interrupt):
        try:
            for rank in crew.ours(ranks.placement.grid.ranks):
                ours, theirs = context.Pipe()
                assignment = Assignment(rank, ranks, None if rank else job, rendezvous, dict(os.environ))
                process = context.Process(target=run_rank, args=(assignment, theirs), name=f"rank-{rank}")
                process.start()
                theirs.close()
                children.append(_Child(ranks.placement.grid.label(rank), process, ours))
            _watch(children, crew, len(ranks.seats))
        finally:
            _end(children)


def _watch(children: Sequence[_Child], crew: Crew, ranks: int) -> None:
    running = list(children)

    def look() -> None:
        for child in list(running):
            ended = child.process.exitcode is not None
            if child.has_failed() and child.failure:
                crew.post(
                    "failed", [child.failure.time, child.label, child.failure.description, child.failure.traceback]
                )
                running.remove(child)
            elif ended:
                crew.post("ended", child.label)
                running.remove(child)

    while len(crew.notices("ended")) < ranks:
        wait([child.process.sentinel for child in running], timeout=0.1)
        look()
        if crew.notices("failed"):
            time.sleep(0.3)  # The death of a rank can be reported just after its neighbours' complaints about it.
            look()
            _, culprit, description, traceback = min(crew.notices("failed"))
            raise RunFailed(f"{culprit.capitalize()} {description}", traceback)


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
