from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from framework.components import build
from framework.settings import Component

if TYPE_CHECKING:
    from framework.trainer.loop import Trainer


class Callback:
    """Watches a run, and may stop it. Every hook fires on the leader alone, in the order of `callbacks`.

    A callback needs no collectives: `trainer.evaluate` and its like drive all ranks for it. It is also built
    once before launch, to check its settings, so its constructor should do no work.
    """

    priority: ClassVar[int] = 0
    """A callback with a higher one goes first, wherever it stands in `callbacks`."""

    def before_training(self, trainer: Trainer) -> None:
        """All ranks are up, and `trainer.step` is 0."""

    def after_step(self, trainer: Trainer) -> None:
        """The update is applied, and `trainer.metrics` has this step's numbers."""

    def after_training(self, trainer: Trainer) -> None:
        """The run has finished or was stopped. It does not fire after a failure."""

    def during_evaluation(self, trainer: Trainer, part: str, done: int, total: int) -> None:
        """A round of an evaluation is about to start, with `done` of its `total` samples behind it."""

    def on_metrics(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        """A step's line of metrics.jsonl is complete, with all that callbacks added to it."""

    def close(self, trainer: Trainer, summary: Mapping[str, Any]) -> None:
        """Fires in reverse order, however the run ended, if `before_training` began. No rank will answer."""


def build_callbacks(components: Mapping[str, Component]) -> list[Callback]:
    built = [build(Callback, component, f"callbacks.{name}") for name, component in components.items()]
    return sorted(built, key=lambda callback: -callback.priority)
