"""Follows a monitored metric through a run, for the callbacks that act on its best value."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from framework.runs.folder import RunFolder
from framework.runs.monitor import Monitor
from framework.system.terminal import print_warning_once

if TYPE_CHECKING:
    from framework.trainer.trainer import Trainer

_STATE = "step", "value", "values_since", "latest_step"


@dataclass
class BestSoFar:
    """The best value that has been logged, with its step, and how many values have come since."""

    monitor: Monitor = field(default_factory=Monitor)
    min_delta: float = 0.0
    step: int | None = None
    value: float | None = None
    values_since: int = 0
    latest_step: int = -1
    """The step of the last value, so that none is counted twice."""
    _names: set[str] = field(default_factory=set)

    def begin(self, monitor: Monitor, trainer: Trainer) -> None:
        """Starts to follow a metric. Without a loaded state of it, a resumed run's past is read from its log."""
        if monitor != self.monitor or trainer.resumed.has_other_validation:
            self.load_state_dict(BestSoFar(monitor).state_dict())
        if self.latest_step < 0 and not trainer.resumed.has_other_validation:
            for row in RunFolder(trainer.folder).metrics():
                self._take(row["step"], row)
        self.observe(trainer)

    def observe(self, trainer: Trainer) -> bool:
        """Takes this step's value, and returns whether there was a new one."""
        self._names |= trainer.metrics.keys()
        is_stale = trainer.step == trainer.resumed.step and trainer.resumed.has_other_validation
        return not is_stale and self._take(trainer.step, trainer.metrics)

    def warn_if_unknown(self, has_ended: bool) -> None:
        """Warns of a metric that is not logged: at the end, or as soon as others of its section are."""
        metric = self.monitor.metric
        has_neighbors = any(name.partition("/")[0] == metric.partition("/")[0] for name in self._names)
        if self.latest_step < 0 and (has_neighbors or has_ended):
            close = difflib.get_close_matches(metric, self._names, n=1, cutoff=0.8)
            advice = f"Did you mean {close[0]}?" if close else "Check the data and the callback that would log it."
            print_warning_once(f"{metric} is monitored, but has not been logged. {advice}")

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": list(self.monitor)} | {key: getattr(self, key) for key in _STATE}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({key: state[key] for key in _STATE}, monitor=Monitor(*state["monitor"]))

    def _take(self, step: int, metrics: Mapping[str, Any]) -> bool:
        """Records a step's value, and returns whether it was new. One that is not finite counts as no better."""
        if self.monitor.metric not in metrics or step <= self.latest_step:
            return False
        self.latest_step = step
        self.values_since += 1
        value = self.monitor.value(metrics)
        if value is not None and self.monitor.beats(value, self.value, self.min_delta):
            self.step = step
            self.value = value
            self.values_since = 0
        return True
