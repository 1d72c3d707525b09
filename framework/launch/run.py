"""Launches one run, from its config to its summary. `framework.train` is defined here."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from framework.config.composition import resolve
from framework.config.settings import flatten
from framework.errors import RunFailed, Stopped, UserError
from framework.launch.checks.resume import check_resume, finished_summary, is_requeued
from framework.launch.cluster.launcher_group import LauncherGroup
from framework.launch.cluster.scheduler import under_torchrun
from framework.launch.preparation import ProgramFactory, prepare
from framework.launch.stored_settings import StoredRun, find_stored_run, over_stored
from framework.launch.supervision.restart_loop import RestartLoop
from framework.runs.data_text import config_without_text
from framework.runs.folder import Identity, RunFolder
from framework.system.terminal import console, printable, short_path


def train(config: DictConfig, folder: str | Path) -> dict[str, Any]:
    """Runs `config` with `folder` as its run folder, and returns what summary.json holds.

    Raises `UserError` for a mistake in the settings or the data, `RunFailed` if a rank fails, and
    `KeyboardInterrupt` once a signal or an outage of the link has stopped the run.
    """
    path = Path(folder).resolve()
    return launch(config, RunFolder(path), Identity(path.name))


def launch(
    config: DictConfig,
    folder: RunFolder,
    identity: Identity,
    make_program: ProgramFactory | None = None,
    is_abandoned: Callable[[], bool] = lambda: False,
) -> dict[str, Any]:
    """Prepares a config, claims its run folder and runs it. Under torchrun, the leader's `folder` counts.

    With `make_program`, no dataset is read, and the leader runs the program that it returns in place of `Trainer`.
    On a thread, which gets no signal, the ranks are killed once `is_abandoned` says so.
    """
    launchers = find_launcher_group()
    config, options = _with_stored_settings(config, folder, launchers)
    preparation = prepare(config, folder, identity, launchers, options, make_program)
    ranks, job = preparation.jobs(preparation.settings.parallelism, launchers)
    with launchers.together():
        done = finished_summary(job) if job and preparation.in_place and not make_program else None
    if done := launchers.all_gather(done)[0]:
        if launchers.is_leader:
            console().print(printable(f"{short_path(folder.path)} has finished already."))
        return done
    restart_loop = RestartLoop(config, preparation, launchers, (ranks, job), is_abandoned)
    with restart_loop.request.listening(), contextlib.ExitStack() as claims:
        with launchers.together():
            if job:
                check_resume(job, preparation.in_place)
            if launchers.is_leader:
                stored = preparation.stored_config
                private = config_without_text(stored) != stored
                claim = folder.claimed(preparation.identity, stored, preparation.start, preparation.in_place, private)
                claims.enter_context(claim)
        try:
            return restart_loop.run()
        except Stopped:
            raise
        except (RunFailed, UserError, KeyboardInterrupt) as error:
            if launchers.is_leader:  # The leader may have died, or have seen only a symptom.
                preparation.write_summary("failed", str(error) or "Interrupted.")
            raise


def _with_stored_settings(
    config: DictConfig, folder: RunFolder, launchers: LauncherGroup
) -> tuple[DictConfig, dict[str, str]]:
    """The leader reads the run that is resumed, if any, and every launcher applies its command to that."""
    with launchers.together():
        resume = OmegaConf.select(config, "trainer.resume", throw_on_resolution_failure=False)
        stored = None
        if launchers.is_leader:
            resume = resume or ("auto" if is_requeued(folder) else None)
            stored = find_stored_run(resume, folder)
    resume, stored = launchers.all_gather([resume, stored])[0]
    with launchers.together():
        config, options = over_stored(config, stored and StoredRun(*stored))
        if resume == "auto":
            config.trainer.resume = resume
        values = resolve(config)
    launchers.check_equal(flatten(values))
    return config, options


def find_launcher_group() -> LauncherGroup:
    """Returns the launchers of this job: this process alone, or all of torchrun's workers."""
    return _torchrun_group() if under_torchrun() else LauncherGroup()


@functools.cache
def _torchrun_group() -> LauncherGroup:
    from framework.launch.cluster.torchrun import TorchrunLauncherGroup

    return TorchrunLauncherGroup()
