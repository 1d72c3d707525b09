from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from framework.settings import Count
from framework.trainer.callback import Callback

if TYPE_CHECKING:
    from framework.trainer.loop import Trainer


@dataclass
class Evaluate(Callback):
    """Logs `val/loss` and `test/loss` before and after training, and `val/loss` every so many steps."""

    every: Count | None
    before: bool

    def before_training(self, trainer: Trainer) -> None:
        if self.before:
            self._log(trainer, "val", "test")

    def after_step(self, trainer: Trainer) -> None:
        if self.every and trainer.step % self.every == 0:
            self._log(trainer, "val")

    def after_training(self, trainer: Trainer) -> None:
        self._log(trainer, "val", "test")

    def _log(self, trainer: Trainer, *parts: str) -> None:
        for part in parts:
            if f"{part}/loss" not in trainer.metrics and (loss := trainer.evaluate(part)) is not None:
                trainer.metrics[f"{part}/loss"] = loss
