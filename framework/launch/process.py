"""The life of one rank's process."""

import contextlib
import os
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from framework.errors import BadState, HorseshoeError, UserError
from framework.launch.lifeline import Cause, Failure, Lifeline
from framework.trainer.callback import Callback, build_callbacks
from framework.trainer.job import Job, RankJob, Seat

if TYPE_CHECKING:
    from framework.trainer.rank import Rank, Rendezvous


@dataclass(frozen=True)
class Assignment:
    rank: int
    job: RankJob
    leader_job: Job | None
    rendezvous: "Rendezvous"
    environment: dict[str, str]
    """The launcher's, as it is now. A fork would have the one that its server started with."""


def run_rank(assignment: Assignment, launcher: Connection, *outputs: Connection) -> None:
    """`outputs` are the launcher's stdout and stderr as they are now."""
    for descriptor, output in enumerate(outputs, start=1):
        os.dup2(output.fileno(), descriptor)
    lifeline, failure = Lifeline(launcher), None
    os.environ.clear()
    os.environ.update(assignment.environment)
    try:
        _work(assignment, lifeline)
    except BaseException as error:
        failure = _failure(assignment.rank, error, assignment.job.is_apart)
    lifeline.end(failure)


def _work(assignment: Assignment, lifeline: Lifeline) -> None:
    import torch

    from framework import devices
    from framework.trainer.out_of_memory import explaining_out_of_memory
    from framework.trainer.rank import Rank

    job, leader_job = assignment.job, assignment.leader_job
    take_seat(job.seats[assignment.rank], job.settings.seed)
    device = torch.device(job.seats[assignment.rank].device)
    lifeline.watch_device(lambda: devices.synchronize(device, poll_s=0.05), assignment.rank, job.patience_s)
    callbacks = build_callbacks(leader_job.settings.callbacks) if leader_job else {}
    with explaining_out_of_memory(device, lambda: []):
        rank = Rank.join(job, assignment.rank, assignment.rendezvous)
    with explaining_out_of_memory(device, lambda: rank.worker.largest):
        _serve(assignment, rank, callbacks, lifeline)


def _serve(assignment: Assignment, rank: "Rank", callbacks: dict[str, Callback], lifeline: Lifeline) -> None:
    from framework.trainer.engine import Engine
    from framework.trainer.loop import Trainer

    job, leader_job = assignment.job, assignment.leader_job
    lifeline.rescue = rank.worker.storage.rescue
    if rank.gateway and job.is_apart:
        lifeline.on_stop = rank.gateway.wire.give_up_if_down

    def interruption() -> str | None:
        return lifeline.stop_reason

    rank.meet(job, assignment.rendezvous, interruption, lifeline.hello)
    if leader_job is None:
        rank.follow(interruption, lifeline.hello)
        return
    engine = Engine(job, rank)
    leader_job.folder.write_ranks(engine.ranks)
    with lifeline.unwinding():
        Trainer(leader_job, engine, callbacks).fit(lambda: interruption() or engine.commands.interruption)


def _failure(rank: int, error: BaseException, is_apart: bool) -> Failure:
    if is_apart and type(error).__name__ in set(Cause):
        return Failure(time.time(), rank, str(error), cause=Cause(type(error).__name__))
    if isinstance(error, UserError):
        return Failure(time.time(), rank, str(error), cause=Cause.MISTAKE)
    if isinstance(error, HorseshoeError):
        cause = Cause.BAD_STATE if isinstance(error, BadState) else Cause.FAULT
        return Failure(time.time(), rank, f"failed: {error}", cause=cause)
    return Failure(time.time(), rank, f"raised {type(error).__name__}: {error}", traceback.format_exc())


def take_seat(seat: Seat, seed: int) -> None:
    import torch

    torch.manual_seed(seed)
    torch.set_num_threads(seat.threads)
    if seat.device != "cpu":
        torch.cuda.set_device(seat.device)
    elif os.sched_getscheduler(0) == os.SCHED_OTHER:
        # Woken on a busy core, gloo's thread would displace the one that holds its lock, and then spin on that lock.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
