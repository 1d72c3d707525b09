from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from framework.callbacks.best_so_far import BestSoFar
from framework.config.settings import Count, NonNegative
from framework.runs.monitor import Mode, Monitor
from framework.trainer.callback import Callback

if TYPE_CHECKING:
    from framework.trainer.trainer import Trainer


@dataclass
class EarlyStop(Callback):
    """Ends the run once `patience` values of a metric in a row have failed to beat its best by `min_delta`."""

    monitor: str | None
    """By default it is that of the checkpoints."""
    mode: Mode
    patience: Count
    min_delta: NonNegative

    priority = -0.5  # It reads what the others have added to the step, and the checkpoint saves its state.

    def __post_init__(self) -> None:
        self._monitor = Monitor.of(self.monitor, self.mode) if self.monitor else None
        self._best = BestSoFar(min_delta=self.min_delta)

    def before_training(self, trainer: Trainer) -> None:
        self._best.begin(self._monitor or Monitor.of_config(trainer.config, self.mode), trainer)

    def after_step(self, trainer: Trainer) -> None:
        best = self._best
        if best.observe(trainer) and best.values_since >= self.patience and trainer.step < trainer.total_steps:
            since = "" if best.value is None else f" on the {best.value:.4g} of step {best.step:,}"
            trainer.stop(f"{best.monitor.metric} has not improved{since}, {best.values_since} times in a row.")
        best.warn_if_unknown(has_ended=trainer.step == trainer.total_steps)

    def state_dict(self) -> dict[str, Any]:
        return self._best.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best.load_state_dict(state)
