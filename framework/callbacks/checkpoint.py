from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from framework.callbacks.best_so_far import BestSoFar
from framework.config.settings import Count, Positive
from framework.runs.monitor import Mode, Monitor
from framework.trainer.callback import Callback

if TYPE_CHECKING:
    from framework.trainer.trainer import Trainer


@dataclass
class Checkpoint(Callback):
    """Saves every so many steps or minutes, at each new best value of a metric, and at the end."""

    every: Count | None
    every_minutes: Positive | None
    keep: Count | None
    keep_best: bool
    copy_cloud: bool
    in_sweeps: bool
    monitor: str = "val/loss"
    mode: Mode = "auto"

    priority = -1  # so that it saves what the others have added to the step

    def __post_init__(self) -> None:
        self._best = BestSoFar(Monitor.of(self.monitor, self.mode))

    def before_training(self, trainer: Trainer) -> None:
        trainer.checkpoints.retain(self.keep, self.keep_best, self.copy_cloud, *self._best.monitor)
        trainer.checkpoints.saves_best = self.keep_best and self._saves_weights(trainer)
        self._best.observe(trainer)
        trainer.checkpoints.check_directories()
        if self._saves_weights(trainer) or self.every:
            trainer.checkpoints.check_room()
        self._saved_at = time.monotonic()
        self._has_saved = False

    def after_step(self, trainer: Trainer) -> None:
        self._check_monitor(trainer, has_ended=False)
        due = (
            (self.every and trainer.step % self.every == 0)
            or (self.every_minutes and time.monotonic() - self._saved_at >= 60 * self.every_minutes)
            or (trainer.checkpoints.saves_best and trainer.checkpoints.would_be_best(trainer.metrics))
        )
        if due and trainer.step < trainer.total_steps and not trainer.stop_reason:  # The last is saved below.
            trainer.save(in_background=True)
            self._saved_at = time.monotonic()
            self._has_saved = True

    def after_training(self, trainer: Trainer) -> None:
        self._check_monitor(trainer, has_ended=True)
        has_saved = self._has_saved or trainer.checkpoints.newest()  # An earlier step must not look like the last.
        if trainer.total_steps and (trainer.stop_reason or self._saves_weights(trainer) or self.every or has_saved):
            trainer.save()

    def _check_monitor(self, trainer: Trainer, has_ended: bool) -> None:
        """Warns of a monitor that is never logged, unless it is the default or was perhaps logged before a resume."""
        self._best.observe(trainer)
        if self._best.monitor != Monitor() and trainer.resumed.step is None:
            self._best.warn_if_unknown(has_ended)

    def _saves_weights(self, trainer: Trainer) -> bool:
        return self.in_sweeps or not trainer.run.sweep
