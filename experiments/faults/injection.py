"""An optimizer that makes one rank fail once, at a chosen moment of a chosen step."""

import json
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from experiments.faults.disks import fill, make_room
from framework import Callback, Trainer
from framework.distributed.overlap import Reductions
from framework.pipeline.stage import Stage
from framework.system import disk as files
from framework.worker.worker import Worker

CRASHES = "SIGKILL", "SIGSTOP", "exception"
STOP_SIGNALS = "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"
MOMENTS = "forward", "backward", "reduction", "optimizer", "save"


class FaultyAdamW(torch.optim.AdamW):
    """Each of `faults` is a kind, a moment, a rank and a step. When one strikes, it notes when in `marks`."""

    def __init__(self, params: Any, faults: list[tuple[str, str, int, int]], marks: str, **settings: Any) -> None:
        super().__init__(params, **settings)
        self._faults, self._marks, self._now = faults, Path(marks), {"rank": -1, "step": 0}
        if not dist.is_initialized():  # The launcher builds one too, to check the settings.
            return
        self._before(Worker, "execute", lambda worker, command: self._now.update(vars(command), rank=worker._site.rank))
        self._before(Stage, "_forward", lambda *_: self._strike("forward"))
        self._before(Stage, "_backward", lambda *_: self._strike("backward"))
        self._before(Reductions, "start", lambda *_: self._strike("reduction"))
        self._before(files, "digest", lambda file: ".partial" in str(file) and self._strike("save"))

    def step(self) -> None:
        """The fault comes when the matrices are updated and the norms are not."""
        groups = self.param_groups
        self.param_groups = groups[:1]
        super().step()
        self._strike("optimizer")
        self.param_groups = groups[1:]
        super().step()
        self.param_groups = groups

    def _strike(self, moment: str) -> None:
        for number, (kind, when, rank, step) in enumerate(self._faults):
            mark = self._marks / f"fault{number}"
            if (when, rank) == (moment, self._now["rank"]) and self._now["step"] >= step and not mark.exists():
                mark.write_text(json.dumps([time.time(), self._now["step"]]))
                self._inject(kind)

    def _inject(self, kind: str) -> None:
        if kind == "exception":
            raise ArithmeticError("injected")
        if kind == "full_disk":
            fill(self._marks / "disk")
        elif kind == "closed_output":
            reader, writer = os.pipe()
            os.close(reader)
            for descriptor in 1, 2:
                os.dup2(writer, descriptor)
        elif kind in STOP_SIGNALS:  # to the launcher and to all that it has started
            fork_server = psutil.Process().parent()
            for process in fork_server.parent(), fork_server, *fork_server.children():
                process.send_signal(getattr(signal, kind))
        else:
            os.kill(os.getpid(), getattr(signal, kind))

    @staticmethod
    def _before(owner: Any, name: str, hook: Callable[..., object]) -> None:
        original = getattr(owner, name)

        def hooked(*arguments: Any) -> Any:
            hook(*arguments)
            return original(*arguments)

        setattr(owner, name, hooked)


class Clock(Callback):
    """Logs when each step ended, and which start of the ranks took it."""

    def after_step(self, trainer: Trainer) -> None:
        restored = trainer.resumed.step == trainer.step
        trainer.metrics |= {"clock/time": time.time(), "clock/leader": 0 if restored else os.getpid()}


@dataclass
class FullDisk(Callback):
    """Keeps a `small_disk` full from the step `since` on, and makes room at the step `until`."""

    disk: Path
    since: int | None = None
    until: int | None = None

    def after_step(self, trainer: Trainer) -> None:
        if self.until is not None and trainer.step >= self.until:
            make_room(self.disk)
        elif self.since is not None and trainer.step >= self.since:
            trainer.checkpoints.poll(wait=True)
            fill(self.disk)


def full_disk(disk: Path, since: int | None = None, until: int | None = None) -> list[str]:
    settings = {"_target_": f"{__name__}.FullDisk", "disk": disk, "since": since, "until": until}
    return [f"+callbacks.full_disk.{key}={value}" for key, value in settings.items() if value is not None]


def injecting(faults: list[tuple[str, str, int, int]], marks: Path) -> list[str]:
    listed = ",".join(f"[{','.join(map(str, fault))}]" for fault in faults)
    optimizer = [
        f"optimizer._target_={__name__}.FaultyAdamW",
        "optimizer.works_on=shards",
        f"+optimizer.faults=[{listed}]",
    ]
    return [*optimizer, f"+optimizer.marks={marks}", f"+callbacks.clock._target_={__name__}.Clock"]
