"""Logs to W&B, quietly and without ever prompting, blocking or failing."""

import contextlib
import os
import queue
import shlex
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import psutil

from framework.config.settings import Text
from framework.runs.data_text import MARK
from framework.system.terminal import print_warning, short_path

_TIMEOUT_S = 30.0
"""For the start and for the last upload, unless `WANDB_INIT_TIMEOUT` or `WANDB_FINISH_TIMEOUT` says otherwise."""
_USUAL_START_S = 10.0
"""The caller waits this long for the start, so that a later callback may use `wandb.run`."""
_SLACK_S = 10.0


@dataclass
class WandbSettings:
    """The settings of W&B, as in conf/callbacks/wandb.yaml."""

    project: Text | None
    entity: Text | None
    group: Text | None
    name: Text | None
    tags: list[Text]
    mode: Literal["auto", "online", "offline", "disabled"]
    compare_sweeps: bool
    samples: bool

    def __post_init__(self) -> None:
        if self.project is not None and (set(self.project) & set("/\\#?%:") or not 0 < len(self.project) <= 128):
            raise ValueError(
                f"project={self.project} must be 1 to 128 characters, none of / \\ # ? % :. A team goes in entity."
            )
        if not all(0 < len(tag) <= 64 for tag in self.tags):
            raise ValueError(f"Each of tags={self.tags} must have 1 to 64 characters.")


def import_wandb() -> None:
    """Imports `wandb` with its error reports turned off, which it would send even offline."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb  # noqa: F401


def choose_mode(wanted: str) -> str:
    """Resolves the W&B mode. `auto` follows `WANDB_MODE`, and without credentials online becomes offline."""
    import wandb

    mode = wandb.setup(wandb.Settings(silent=True)).settings.mode if wanted == "auto" else wanted
    if mode not in ("online", "run", "shared") or wandb.login(prompt=False, verify=False):
        return mode
    if wanted == "online":
        print_warning("callbacks.wandb.mode=online needs `wandb login`, so this run logs offline.")
    return "offline"


class Tracker:
    """One W&B run, driven by a thread of its own, so that W&B can neither hold up the caller nor raise in it.

    If W&B cannot be reached, the run logs offline. A run with an `id` continues what has been logged under it.
    """

    def __init__(
        self, tracking: WandbSettings, folder: Path, job_type: str, config: Mapping[str, Any], id: str | None = None
    ) -> None:
        import_wandb()  # Threads that import at once can deadlock.
        os.environ["WANDB_SILENT"] = "true"
        tracking = replace(tracking, project=tracking.project or os.environ.get("WANDB_PROJECT") or "horseshoe")
        with contextlib.suppress(OSError):
            (folder / "wandb").mkdir(mode=0o700)  # It may come to hold samples.
        self._timeouts: dict[str, Any] = {
            name: float(os.environ.get(f"WANDB_{name.upper()}") or _TIMEOUT_S)
            for name in ("init_timeout", "finish_timeout")
        }
        self._arguments = {
            **{key: getattr(tracking, key) for key in ("project", "entity", "group", "name", "tags")},
            "job_type": job_type,
            "notes": MARK if tracking.samples else None,
            "id": id,
            "resume": "allow" if id else None,
            "dir": folder,
            "config": dict(config),
        }
        self._calls: queue.SimpleQueue[Callable[[Any], object] | None] = queue.SimpleQueue()
        self._where: str | None = None
        self._started = threading.Event()
        self._thread = threading.Thread(target=self._serve, args=(tracking.mode,), name="wandb", daemon=True)
        self._thread.start()
        self._started.wait(_USUAL_START_S)

    def submit(self, call: Callable[[Any], object]) -> None:
        """Calls `call` with the `wandb.Run`, in the background and in order."""
        if self._thread.is_alive():
            self._calls.put(call)

    def finish(self, exit_code: int) -> str | None:
        """Finishes the run within W&B's timeouts, and returns where to find it or how to upload it."""
        self._exit_code = exit_code
        self._calls.put(None)
        self._started.wait(self._timeouts["init_timeout"] + _SLACK_S)
        self._thread.join(self._timeouts["finish_timeout"] + _SLACK_S)
        if self._thread.is_alive():
            print_warning("W&B does not respond, so the run ends without waiting for it.")
            _kill_helper()
            self._thread.join(_SLACK_S)
        return self._where

    def _serve(self, mode: str) -> None:
        try:
            run = self._start(mode)
            self._started.set()
            if not run.disabled:
                upload = f"to upload it: wandb sync {shlex.quote(short_path(Path(run.dir).parent))}"
                self._where = f"offline; {upload}" if run.offline else f"incomplete; {upload}"
            while (call := self._calls.get()) is not None:
                call(run)
            url = None if run.disabled or run.offline else run.url
            run.finish(exit_code=self._exit_code)
            self._where = url or self._where
        except Exception as error:  # For example, Slurm's signal to a job kills W&B's helper process.
            print_warning(f"W&B has failed, so the rest is in the run folder only: {error!r}")
        finally:
            self._started.set()
            _teardown()

    def _start(self, mode: str) -> Any:
        import wandb

        def init(mode: Any) -> Any:
            # The console and the diff of a checkout can hold samples, and the metadata has the command line.
            private: dict[str, Any] = {"console": "off", "save_code": False, "disable_code": True, "silent": True}
            private["x_disable_meta"] = True
            settings = wandb.Settings(**private, **self._timeouts, finish_timeout_raises=True)
            return wandb.init(**self._arguments, allow_val_change=True, mode=mode, settings=settings)

        try:
            return init(choose_mode(mode))
        except wandb.errors.Error as error:
            print_warning(f"W&B cannot be used online, so this run logs offline: {error}")
            _kill_helper()  # Asked to end, it would first go on waiting for the server.
            _teardown()
            return init("offline")


def _teardown() -> None:
    """Ends W&B's helper process. If that has died, W&B tries to exit with its code."""
    import wandb

    with contextlib.suppress(Exception, SystemExit):
        wandb.teardown()


def _kill_helper() -> None:
    """Kills the process that W&B has started from this one."""
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.name() == "wandb-core":
                child.kill()
