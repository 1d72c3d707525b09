"""The life of one rank's process."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from framework.errors import HorseshoeError, Terminated
from framework.trainer.callback import build_callbacks
from framework.trainer.job import Job, RankJob, Seat

if TYPE_CHECKING:
    from framework.trainer.rank import Rendezvous


@dataclass(frozen=True)
class Assignment:
    rank: int
    job: RankJob
    leader_job: Job | None
    rendezvous: "Rendezvous"
    environment: dict[str, str]
    """The launcher's, as it is now. A fork would have the one that its server started with."""


@dataclass(frozen=True)
class Failure:
    time: float
    """The earliest failure is the cause of the others. It is 0 for a rank that died without a word."""
    description: str
    traceback: str = ""


def run_rank(assignment: Assignment, launcher: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(launcher,), name="launcher-watch", daemon=True).start()
    os.environ.clear()
    os.environ.update(assignment.environment)
    code = 0
    try:
        _work(assignment)
    except Terminated:
        launcher.send(Failure(time.time(), "was ended by SIGTERM."))
        code = 1
    except BaseException as error:
        if isinstance(error, HorseshoeError):
            launcher.send(Failure(time.time(), f"failed: {error}"))
        else:
            launcher.send(Failure(time.time(), f"raised {type(error).__name__}: {error}", traceback.format_exc()))
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # After a failure, threads may still be blocked on peers that will never answer.


def _work(assignment: Assignment) -> None:
    from framework.trainer.engine import Engine
    from framework.trainer.loop import Trainer
    from framework.trainer.rank import Rank

    job, leader_job = assignment.job, assignment.leader_job
    take_seat(job.seats[assignment.rank], job.settings.seed)
    callbacks = build_callbacks(leader_job.settings.callbacks) if leader_job else []
    rank = Rank.join(job, assignment.rank, assignment.rendezvous)
    if leader_job is None:
        rank.follow()
        return
    engine = Engine(job, rank)
    leader_job.folder.write_ranks(engine.ranks)
    with _unwinding_on_sigterm():
        Trainer(leader_job, engine, callbacks).fit()


def take_seat(seat: Seat, seed: int) -> None:
    import torch

    torch.manual_seed(seed)
    torch.set_num_threads(seat.threads)
    if seat.device != "cpu":
        torch.cuda.set_device(seat.device)
    # glibc hands large blocks back to the kernel as soon as they are freed, and every fresh page costs a
    # fault. A step needs the same blocks as the one before, so we keep them.
    with contextlib.suppress(OSError, AttributeError):
        mallopt, trim_threshold, mmap_max = ctypes.CDLL("libc.so.6").mallopt, -1, -4
        mallopt(trim_threshold, -1)
        mallopt(mmap_max, 0)


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Lets the leader close its callbacks. If it is doing so already, it is left to it."""

    def unwind(number: int, frame: object) -> None:
        if sys.exception() is None:
            raise Terminated

    signal.signal(signal.SIGTERM, unwind)
    yield
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _end_with(launcher: Connection) -> None:
    with contextlib.suppress(EOFError, OSError):
        launcher.recv_bytes()
    os._exit(1)
