"""One run, from its config to its summary."""

import contextlib
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from framework.config import choices, resolve
from framework.errors import RunFailed, Stopped, UserError
from framework.launch.attempts import Attempts
from framework.launch.crew import find_crew
from framework.launch.preparation import prepare
from framework.launch.signals import StopRequest, handling_stops
from framework.run_folder import Identity, RunFolder
from framework.settings import flatten
from framework.terminal import console, printable, short_path


def train(config: DictConfig, folder: str | Path) -> dict[str, Any]:
    """Runs `config` with `folder` as its run folder, and returns what summary.json holds.

    Raises `UserError` for a mistake in the settings or the data, `RunFailed` if a rank fails, and
    `KeyboardInterrupt` once a signal or an outage of the link has stopped the run. The ranks import the calling
    script, so it must do its work under `if __name__ == "__main__":`.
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
                claims.enter_context(
                    folder.claimed(preparation.identity, preparation.config, again=preparation.in_place)
                )
        attempts = Attempts(preparation, crew, StopRequest())
        try:
            with handling_stops(attempts.request.handle):
                return attempts.serve() if preparation.settings.link.site == "cloud" else attempts.lead()
        except Stopped:
            raise
        except (RunFailed, UserError, KeyboardInterrupt) as error:
            if crew.leads:  # The leader may have died, or have seen only a symptom.
                preparation.summarise("failed", str(error) or "Interrupted.")
            raise


def _finished_before(config: dict[str, Any], folder: RunFolder) -> dict[str, Any] | None:
    """The summary, if this is a command that resumes, is repeated, and has nothing left to do."""
    flat = flatten(config)
    if flat.get("trainer.resume") is None or flat.get("link.site") == "cloud":
        return None
    if not folder.holds_a_run or not folder.has_config(config):
        return None
    summary = folder.summary()
    return summary if summary and summary["status"] == "finished" else None
