from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from framework.settings import Count, Positive
from framework.trainer.callback import Callback

if TYPE_CHECKING:
    from framework.trainer.trainer import Trainer


@dataclass
class Checkpoint(Callback):
    """Saves every so many steps or minutes, at each new best validation loss, and at the end."""

    every: Count | None
    every_minutes: Positive | None
    keep: Count | None
    keep_best: bool
    copy_cloud: bool
    in_sweeps: bool

    priority = -1  # so that it saves what the others have added to the step

    def before_training(self, trainer: Trainer) -> None:
        trainer.checkpoints.retain(self.keep, self.keep_best, self.copy_cloud)
        trainer.checkpoints.check_directories()
        self._latest, self._has_saved = time.monotonic(), False

    def after_step(self, trainer: Trainer) -> None:
        due = (
            (self.every and trainer.step % self.every == 0)
            or (self.every_minutes and time.monotonic() - self._latest >= 60 * self.every_minutes)
            or (self.keep_best and self._saves_weights(trainer) and trainer.checkpoints.would_be_best(trainer.metrics))
        )
        if due and trainer.step < trainer.total_steps and not trainer.stop_reason:  # The last is saved below.
            trainer.save(in_background=True)
            self._latest, self._has_saved = time.monotonic(), True

    def after_training(self, trainer: Trainer) -> None:
        has_saved = self._has_saved or trainer.checkpoints.newest()  # That one must not pass for the run's result.
        if trainer.total_steps and (trainer.stop_reason or self._saves_weights(trainer) or self.every or has_saved):
            trainer.save()

    def _saves_weights(self, trainer: Trainer) -> bool:
        return self.in_sweeps or not trainer.run.sweep
