"""Decides which of a run's checkpoints is the best, and which are kept."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from framework.runs.monitor import Monitor


class SavedStep(NamedTuple):
    """What a checkpoint was judged by, when it was written."""

    metrics: Mapping[str, float]
    monitor: Monitor
    other_validation: str | None = None
    """Names its validation samples, if they are not today's. Its metrics then compare with none of today's."""


@dataclass
class Retention:
    """The steps that have a checkpoint, and the rule for keeping them."""

    newest: int | None = None
    """How many of the newest are kept. With `None`, all are."""
    keeps_best: bool = True
    monitor: Monitor = field(default_factory=Monitor)
    saved: dict[int, SavedStep] = field(default_factory=dict)

    def best(self) -> int | None:
        return self.monitor.best_step(self._comparable())

    def would_be_best(self, metrics: Mapping[str, float], *rivals: Mapping[str, float]) -> bool:
        others = map(self.monitor.value, [*self._comparable().values(), *rivals])
        value = self.monitor.value(metrics)
        return value is not None and all(self.monitor.beats(value, other) for other in others)

    def kept(self) -> set[int]:
        """Besides the best step, the best by each earlier monitor and on each earlier validation set are kept."""
        steps = sorted(self.saved)
        by_basis: defaultdict[tuple[Monitor, str | None], dict[int, Mapping[str, float]]] = defaultdict(dict)
        for step, each in self.saved.items():
            if (each.monitor, each.other_validation) != (self.monitor, None):
                by_basis[each.monitor, each.other_validation][step] = each.metrics
        bests = [self.best(), *(monitor.best_step(rows) for (monitor, _), rows in by_basis.items())]
        return {
            *steps[-(self.newest or len(steps)) :],
            *(step for step in bests if step is not None and self.keeps_best),
        }

    def _comparable(self) -> dict[int, Mapping[str, float]]:
        return {step: each.metrics for step, each in self.saved.items() if each.other_validation is None}
