"""The life of one rank's process."""

import contextlib
import os
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from framework.errors import BadState, HorseshoeError, UserError
from framework.launch.watchdog import Cause, Failure, Watchdog
from framework.protocol.job import DeviceAssignment, RankJob
from framework.trainer.callback import Callback, build_callbacks
from framework.trainer.job import Job

if TYPE_CHECKING:
    from framework.worker.rank import Rank, Rendezvous


@dataclass(frozen=True)
class RankSpec:
    rank: int
    job: RankJob
    leader_job: Job | None
    rendezvous: "Rendezvous"
    environment: dict[str, str]
    """The launcher's, as it is now. A fork would have the one that its server started with."""


def run_rank(spec: RankSpec, launcher: Connection, *outputs: Connection) -> None:
    """`outputs` are the launcher's stdout and stderr as they are now."""
    for descriptor, output in enumerate(outputs, start=1):
        os.dup2(output.fileno(), descriptor)
    watchdog, failure = Watchdog(launcher), None
    os.environ.clear()
    os.environ.update(spec.environment)
    try:
        _work(spec, watchdog)
    except BaseException as error:
        failure = _failure(spec.rank, error, spec.job.sites_are_separate)
    watchdog.end(failure)


def _work(spec: RankSpec, watchdog: Watchdog) -> None:
    import torch

    from framework.system import devices
    from framework.worker.out_of_memory import explaining_out_of_memory
    from framework.worker.rank import Rank

    job, leader_job = spec.job, spec.leader_job
    bind_device(job.assignments[spec.rank], job.settings.seed)
    device = torch.device(job.assignments[spec.rank].device)
    watchdog.watch_device(lambda: devices.synchronize(device, poll_s=0.05), spec.rank, job.patience_s)
    callbacks = build_callbacks(leader_job.settings.callbacks) if leader_job else {}
    with explaining_out_of_memory(device, lambda: []):
        rank = Rank.join(job, spec.rank, spec.rendezvous)
    with explaining_out_of_memory(device, lambda: rank.worker.largest):
        _serve(spec, rank, callbacks, watchdog)


def _serve(spec: RankSpec, rank: "Rank", callbacks: dict[str, Callback], watchdog: Watchdog) -> None:
    from framework.trainer.engine import Engine
    from framework.trainer.trainer import Trainer

    job, leader_job = spec.job, spec.leader_job
    watchdog.emergency_save = rank.worker.checkpointer.emergency_save
    if rank.gateway and job.sites_are_separate:
        watchdog.on_stop = rank.gateway.wire.give_up_if_down

    def interruption() -> str | None:
        return watchdog.stop_reason

    rank.meet(job, spec.rendezvous, interruption, watchdog.hello)
    if leader_job is None:
        rank.follow(interruption, watchdog.hello)
        return
    engine = Engine(job, rank)
    leader_job.folder.write_ranks(engine.ranks)
    with watchdog.unwinding():
        Trainer(leader_job, engine, callbacks).fit(lambda: interruption() or engine.commands.interruption)


def _failure(rank: int, error: BaseException, sites_are_separate: bool) -> Failure:
    if sites_are_separate and type(error).__name__ in set(Cause):
        return Failure(time.time(), rank, str(error), cause=Cause(type(error).__name__))
    if isinstance(error, UserError):
        return Failure(time.time(), rank, str(error), cause=Cause.MISTAKE)
    if isinstance(error, HorseshoeError):
        cause = Cause.BAD_STATE if isinstance(error, BadState) else Cause.FAULT
        return Failure(time.time(), rank, f"failed: {error}", cause=cause)
    return Failure(time.time(), rank, f"raised {type(error).__name__}: {error}", traceback.format_exc())


def bind_device(assignment: DeviceAssignment, seed: int) -> None:
    import torch

    torch.manual_seed(seed)
    torch.set_num_threads(assignment.threads)
    if assignment.device != "cpu":
        torch.cuda.set_device(assignment.device)
    elif os.sched_getscheduler(0) == os.SCHED_OTHER:
        # Woken on a busy core, gloo's thread would displace the one that holds its lock, and then spin on that lock.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
