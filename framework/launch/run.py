"""Launches one run, from its config to its summary. `framework.train` is defined here."""

import contextlib
import functools
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from framework.errors import RunFailed, Stopped, UserError
from framework.launch.config import choices, resolve
from framework.launch.launcher_group import LauncherGroup
from framework.launch.preparation import prepare
from framework.launch.restart_loop import RestartLoop
from framework.launch.resume_checks import check_resume, finished_summary, resuming_if_requeued
from framework.launch.scheduler import under_torchrun
from framework.reports.data_text import config_without_text
from framework.runs.folder import Identity, RunFolder
from framework.settings import flatten
from framework.system.terminal import console, printable, short_path


def train(config: DictConfig, folder: str | Path) -> dict[str, Any]:
    """Runs `config` with `folder` as its run folder, and returns what summary.json holds.

    Raises `UserError` for a mistake in the settings or the data, `RunFailed` if a rank fails, and
    `KeyboardInterrupt` once a signal or an outage of the link has stopped the run. The ranks import the calling
    script, so it must do its work under `if __name__ == "__main__":`.
    """
    path, resolved = Path(folder).resolve(), resolve(config)
    return launch(resolved, RunFolder(path), Identity(path.name, choices=choices(resolved)))


def launch(config: dict[str, Any], folder: RunFolder, identity: Identity) -> dict[str, Any]:
    """Prepares a resolved config, claims its run folder and runs it. Under torchrun, the leader's `folder` counts."""
    launchers = find_launcher_group()
    launchers.check_equal(flatten(config))
    with launchers.together():
        config = resuming_if_requeued(config, folder) if launchers.is_leader else config
    preparation = prepare(config, folder, identity, launchers)
    ranks, job = preparation.jobs(preparation.settings.parallelism, launchers)
    with launchers.together():
        done = finished_summary(job) if job and preparation.in_place else None
    if done := launchers.all_gather(done)[0]:
        if launchers.is_leader:
            console().print(printable(f"{short_path(folder.path)} has finished already."))
        return done
    restart_loop = RestartLoop(preparation, launchers, (ranks, job))
    with restart_loop.request.listening(), contextlib.ExitStack() as claims:
        with launchers.together():
            if job:
                check_resume(job, preparation.in_place)
            if launchers.is_leader:
                private = config_without_text(preparation.config) != preparation.config
                claim = folder.claimed(
                    preparation.identity, preparation.config, preparation.start, preparation.in_place, private
                )
                claims.enter_context(claim)
        try:
            return restart_loop.run()
        except Stopped:
            raise
        except (RunFailed, UserError, KeyboardInterrupt) as error:
            if launchers.is_leader:  # The leader may have died, or have seen only a symptom.
                preparation.write_summary("failed", str(error) or "Interrupted.")
            raise


def find_launcher_group() -> LauncherGroup:
    """Returns the launchers of this job: this process alone, or all of torchrun's workers."""
    return _torchrun_group() if under_torchrun() else LauncherGroup()


@functools.cache
def _torchrun_group() -> LauncherGroup:
    from framework.launch.torchrun import TorchrunLauncherGroup

    return TorchrunLauncherGroup()
