"""The entry point of a rank's process: it sets the rank up, runs it, and reports any failure to the launcher."""

import contextlib
import functools
import os
import sys
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from framework import errors, link
from framework.launch.rank.fork_server import use_expandable_segments
from framework.launch.rank.main_module import Definitions
from framework.launch.rank.watchdog import Cause, Failure, Stop, Watchdog
from framework.protocol.job import DeviceAssignment, Interruption, RankJob
from framework.runs.folder import RunFolder
from framework.system import backlog, disk
from framework.system.terminal import LossyOutput
from framework.trainer.callback import Callback, build_callbacks
from framework.trainer.job import Job

if TYPE_CHECKING:
    from framework.worker.rank import Rank, Rendezvous

_BETWEEN_SITES: dict[type, Cause] = {
    errors.Outage: Cause.OUTAGE,
    errors.PeerGone: Cause.PEER_GONE,
    errors.EdgeRestarted: Cause.EDGE_RESTARTED,
    errors.Dismissed: Cause.DISMISSED,
    errors.Interrupted: Cause.INTERRUPTED,
    errors.Reshaped: Cause.RESHAPED,
    errors.Reconfigured: Cause.RECONFIGURED,
}


@dataclass(frozen=True)
class RankSpec:
    """The arguments with which one rank's process is started."""

    rank: int
    job: RankJob
    leader_job: Job | None
    folder: RunFolder
    """The run folder of the command that has started it."""
    rendezvous: "Rendezvous"
    environment: dict[str, str]
    """The launcher's current environment. A fork would inherit the one that the fork server started with."""
    unwritten: dict[Path, backlog.PendingWrite]
    """What a full disk has kept the last leader from writing."""


def run_rank(_: Definitions, spec: RankSpec, launcher: Connection, *outputs: Connection) -> None:
    """Runs one rank, and exits its process. `outputs` are the launcher's current stdout and stderr.

    The first argument has done its work by being unpickled before the others.
    """
    for descriptor, output in enumerate(outputs, start=1):
        os.dup2(output.fileno(), descriptor)
    sys.stdout = LossyOutput(sys.stdout)
    sys.stderr = LossyOutput(sys.stderr)
    backlog.adopt(spec.unwritten)
    watchdog = Watchdog(launcher)
    failure = None
    os.environ.clear()
    os.environ.update(spec.environment)
    try:
        _set_up_and_serve(spec, watchdog)
    except BaseException as error:
        failure = _classify_failure(spec.rank, error, spec.job.sites_are_separate, watchdog)
    watchdog.end(failure)


def _set_up_and_serve(spec: RankSpec, watchdog: Watchdog) -> None:
    import torch

    from framework.distributed import collectives, site
    from framework.pipeline import channels, link_channels
    from framework.system import devices
    from framework.worker.out_of_memory import explaining_out_of_memory
    from framework.worker.rank import Rank

    job = spec.job
    leader_job = spec.leader_job
    watchdog.communication_modules = torch.distributed, collectives, site, link, channels, link_channels, devices
    bind_device(job.assignments[spec.rank], job.settings.seed)
    device = torch.device(job.assignments[spec.rank].device)
    watchdog.watch_device(lambda: devices.synchronize(device, poll_s=0.05), spec.rank, job.patience_s)
    callbacks = build_callbacks(leader_job.settings.callbacks) if leader_job else {}
    with explaining_out_of_memory(device, lambda: []):
        rank = Rank.join(job, spec.rank, spec.rendezvous)
    with explaining_out_of_memory(device, lambda: rank.worker.rounds.largest_microbatch):
        _serve(spec, rank, callbacks, watchdog)


def _serve(spec: RankSpec, rank: "Rank", callbacks: dict[str, Callback], watchdog: Watchdog) -> None:
    from framework.trainer.engine import Engine
    from framework.trainer.reward_trainer import RewardTrainer
    from framework.trainer.step import TrainingStep
    from framework.trainer.trainer import Trainer
    from framework.worker.cloud_log import CloudLog

    job = spec.job
    leader_job = spec.leader_job
    watchdog.emergency_save = rank.worker.checkpointer.emergency_save
    if rank.gateway and job.sites_are_separate:
        watchdog.on_stop = rank.gateway.wire.give_up_if_down

    def interruption() -> Interruption | None:
        return watchdog.interruption

    rank.meet(job, spec.folder.path, spec.rendezvous, interruption, watchdog.hello)
    if leader_job is None:
        log = CloudLog(spec.folder, rank.gateway) if rank.gateway and job.sites_are_separate else None
        rank.follow(interruption, watchdog.hello, log)
        return
    engine = Engine(job, rank)
    leader_job.folder.write_ranks(engine.ranks)

    def any_interruption() -> Interruption | None:
        return interruption() or engine.client.interruption

    with watchdog.unwinding():
        step = TrainingStep(leader_job, engine)
        if leader_job.program:
            stop = leader_job.program(step, any_interruption)
        else:
            kind = RewardTrainer if leader_job.objective.rollouts else Trainer
            stop = kind(step, callbacks).fit(any_interruption)
    if stop:
        watchdog.send(Stop(stop))


def _classify_failure(rank: int, error: BaseException, sites_are_separate: bool, watchdog: Watchdog) -> Failure:
    *_, (innermost, line) = traceback.walk_tb(error.__traceback__)
    # A collective that times out raises a plain RuntimeError.
    in_collective = isinstance(error, RuntimeError) and watchdog.is_communicating(innermost)
    may_be_timeout = in_collective or isinstance(error, errors.LinkTimeout | TimeoutError)
    failure = functools.partial(Failure, time.time(), rank, may_be_timeout=may_be_timeout)
    if sites_are_separate and (cause := _BETWEEN_SITES.get(type(error))):
        return failure(str(error), cause=cause, replicas=error.replicas if isinstance(error, errors.Reshaped) else 0)
    if isinstance(error, errors.UserError):
        return failure(str(error), cause=Cause.MISTAKE)
    if isinstance(error, errors.StorageError):
        return failure(str(error), cause=Cause.STORAGE)
    if disk.is_full(error):
        where = f"{innermost.f_code.co_filename}:{line}"
        return failure(f"The disk is full: {error}, at {where}. Make room, and resume.", cause=Cause.STORAGE)
    if isinstance(error, errors.HorseshoeError):
        return failure(f"failed: {error}", cause=Cause.BAD_STATE if isinstance(error, errors.BadState) else Cause.FAULT)
    return failure(f"raised {type(error).__name__}: {error}", traceback.format_exc())


def bind_device(assignment: DeviceAssignment, seed: int) -> None:
    """Sets this process's seed, thread count and CUDA device."""
    import torch

    torch.manual_seed(seed)
    torch.set_num_threads(assignment.threads)
    if assignment.device != "cpu":
        use_expandable_segments()
        torch.cuda.set_device(assignment.device)
    elif os.sched_getscheduler(0) == os.SCHED_OTHER:
        # Woken on a busy core, gloo's thread would displace the one that holds its lock, and then spin on that lock.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
