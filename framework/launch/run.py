"""One run, from its config to its summary."""

import contextlib
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from framework.config import choices, resolve
from framework.errors import RunFailed, Stopped, UserError
from framework.launch.crew import Crew, find_crew
from framework.launch.elastic import REGROWING, Capacity
from framework.launch.lifeline import Cause, Failure
from framework.launch.preparation import Preparation, prepare
from framework.launch.signals import StopRequest, handling_stops
from framework.launch.supervisor import Supervisor
from framework.run_folder import Identity, RunFolder, flatten
from framework.terminal import complain, console, printable, short_path
from framework.trainer.job import RankJob


def train(config: DictConfig, folder: str | Path) -> dict[str, Any]:
    """Runs `config` with `folder` as its run folder, and returns what summary.json holds.

    Raises `UserError` for a mistake in the settings or the data, `RunFailed` if a rank fails, and
    `KeyboardInterrupt` once a signal has stopped the run. The ranks import the calling script, so it must do
    its work under `if __name__ == "__main__":`.
    """
    path, resolved = Path(folder).resolve(), resolve(config)
    return launch(resolved, RunFolder(path), Identity(path.name, choices=choices(resolved)))


def launch(config: dict[str, Any], folder: RunFolder, identity: Identity) -> dict[str, Any]:
    """Under torchrun, the leader's `folder` is the one that counts."""
    crew = find_crew()
    crew.agree(flatten(config))
    with crew.together():
        done = _finished_before(config, folder) if crew.leads else None
    if done := crew.share(done)[0]:
        if crew.leads:
            console().print(printable(f"{short_path(folder.path)} has finished already."))
        return done
    preparation = prepare(config, folder, identity, crew)
    with contextlib.ExitStack() as claims:
        with crew.together():
            if crew.leads:
                claims.enter_context(folder.claimed(preparation.identity, config, again=preparation.in_place))
        try:
            return _attempts(preparation, crew)
        except Stopped:
            raise
        except (RunFailed, UserError, KeyboardInterrupt) as error:
            if preparation.dataset:  # The leader may have died, or have seen only a symptom.
                folder.write_summary("failed", str(error) or "Interrupted.", preparation.dataset.summary())
            raise


def _attempts(preparation: Preparation, crew: Crew) -> dict[str, Any]:
    """One set of ranks or, in an elastic run on one machine, one after another."""
    capacity, request, folder = Capacity(preparation.settings.parallelism), StopRequest(), preparation.folder

    def stop_reason() -> str | None:
        return f"{request.signal} has come." if request.signal else capacity.stop_reason()

    with handling_stops(request.handle):
        while True:
            ranks, job = preparation.jobs(capacity.settings, crew, capacity.lost_devices)
            if job:
                folder.forget_summary()
            if failure := Supervisor(ranks, job, crew, stop_reason).run():
                error = _error(failure, ranks)
                ended = (folder.summary() or {}).get("status") == "finished"
                if crew.world_size or request.signal or ended or not capacity.shrink(failure, ranks):
                    raise error
                complain(f"{error} The run goes on with dp={capacity.settings.dp}.", "Warning")
                continue
            summary, stops = crew.share([folder.summary() if job else None, crew.notices("stop")])[0]
            if signals := [reason for reason in stops if reason != REGROWING]:
                raise Stopped(signals[0], summary)
            if summary["reason"] != REGROWING:
                return summary
            capacity.regrow()


def _error(failure: Failure, ranks: RankJob) -> Exception:
    if failure.cause == Cause.MISTAKE:
        return UserError(failure.description)
    grid = ranks.placement.grid
    label = grid.label(failure.rank) if failure.rank in grid.ranks else f"rank {failure.rank}"
    return RunFailed(f"{label.capitalize()} {failure.description}", failure.traceback)


def _finished_before(config: dict[str, Any], folder: RunFolder) -> dict[str, Any] | None:
    """The summary, if this is a command that resumes, is repeated, and has nothing left to do."""
    if flatten(config).get("trainer.resume") is None or not folder.holds_a_run or not folder.has_config(config):
        return None
    summary = folder.summary()
    return summary if summary and summary["status"] == "finished" else None
