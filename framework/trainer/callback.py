"""The interface of the callbacks that run on the leader."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from framework.config.components import build
from framework.config.settings import Component

if TYPE_CHECKING:
    from framework.trainer.trainer import Trainer


class Callback:
    """Watches a run, and may stop it. Every hook fires on the leader alone, in the order of `callbacks`.

    A callback needs no collectives: `trainer.evaluate` and its like drive all ranks for it. It is also built
    once before launch, to check its settings, so its constructor should do no work.
    """

    priority: ClassVar[float] = 0
    """A callback with a higher one goes first, wherever it stands in `callbacks`."""

    def before_training(self, trainer: Trainer) -> None:
        """Fires when all ranks are up, and `trainer.step` is 0 or that of the checkpoint."""

    def after_step(self, trainer: Trainer) -> None:
        """Fires when the update is applied, and `trainer.metrics` has this step's numbers."""

    def after_training(self, trainer: Trainer) -> None:
        """Fires when the run has finished or was stopped, but not after a failure or a signal."""

    def during_evaluation(self, trainer: Trainer, part: str, done: int, total: int) -> None:
        """Fires before each round of an evaluation of the split `part`, with `done` of `total` samples behind it."""

    def before_saving(self, trainer: Trainer) -> None:
        """Fires before a checkpoint is written. Raising an error prevents that."""

    def state_dict(self) -> dict[str, Any]:
        """Returns the callback's state, as plain JSON, for a checkpoint."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Fires ahead of `before_training`, in a run that resumes."""

    def on_metrics(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        """Fires when a step's line of metrics.jsonl is complete, with all that callbacks added to it."""

    def close(self, trainer: Trainer, summary: Mapping[str, Any]) -> None:
        """Fires in reverse order, however the run ended, if `before_training` began. No rank will answer."""


def build_callbacks(components: Mapping[str, Component]) -> dict[str, Callback]:
    """Builds the callbacks, in the order in which they fire."""
    built = {name: build(Callback, component, f"callbacks.{name}") for name, component in components.items()}
    return dict(sorted(built.items(), key=lambda item: -item[1].priority))
