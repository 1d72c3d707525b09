from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from framework.config.settings import Count
from framework.trainer.callback import Callback

if TYPE_CHECKING:
    from framework.trainer.trainer import Trainer

_VALIDATIONS = 10
_TIME_SHARE = 0.1


@dataclass
class Evaluate(Callback):
    """Evaluates on the validation and test data before and after training, and validates every so many steps.

    It logs `val/loss`, `val/cross_entropy`, `val/token_accuracy` and the objective's metrics. A named set also has
    its own, such as `val/math/loss`.
    """

    every: Count | Literal["auto"] | None
    before: bool

    def before_training(self, trainer: Trainer) -> None:
        self._every = validation_interval(self.every, trainer)
        if self.before and trainer.step == 0:
            self._log(trainer, "val", "test")

    def after_step(self, trainer: Trainer) -> None:
        if self._every and trainer.step % self._every == 0:
            self._log(trainer, "val")

    def after_training(self, trainer: Trainer) -> None:
        self._log(trainer, "val", "test")

    def _log(self, trainer: Trainer, *splits: str) -> None:
        for split in splits:
            # Metrics that came with a checkpoint may be of other data.
            is_logged = f"{split}/token_accuracy" in trainer.metrics or f"{split}/reward" in trainer.metrics
            if not is_logged or trainer.step == trainer.resumed.step:
                trainer.metrics |= trainer.evaluation_metrics(split)


def validation_interval(every: int | Literal["auto"] | None, trainer: Trainer) -> int | None:
    """Resolves `every` for a run."""
    if every != "auto":
        return every
    if not (val := trainer.dataset.splits.get("val")):
        return None
    step_tokens = trainer.dataset.workload.sample_tokens * trainer.config["trainer"]["batch_size"]
    return auto_interval(trainer.total_steps, step_tokens, val.lengths.sum(), trainer.model.has_adapters)


def auto_interval(steps: int, step_tokens: float, val_tokens: float, has_adapters: bool) -> int:
    """The steps between validations: a run validates ten times, or less often if that takes over 10% of its time.

    Time is counted in passes over tokens and not by a clock, so that runs validate at the same steps on any machine.
    """
    training = steps * step_tokens * (2 if has_adapters else 3)
    affordable = math.floor(training * _TIME_SHARE / (1 - _TIME_SHARE) / val_tokens)
    return max(1, math.ceil(steps / min(_VALIDATIONS, max(1, affordable))))
