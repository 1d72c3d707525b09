"""The metric by which steps and runs are judged."""

import math
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

Mode = Literal["min", "max", "auto"]

_USUAL_MODES: dict[Literal["min", "max"], str] = {
    "min": r"(loss|cross_entropy)$",
    "max": r"(accuracy|score|margin|per_second|mfu)$",
}


class Monitor(NamedTuple):
    """A logged metric, and whether its lowest or its highest value is the best."""

    metric: str = "val/loss"
    mode: Literal["min", "max"] = "min"

    @classmethod
    def of(cls, metric: str, mode: Mode = "auto") -> "Monitor":
        """`auto` is `min` for a loss, and `max` for an accuracy, a score or a margin. For others it raises."""
        chosen = usual_mode(metric) if mode == "auto" else mode
        if chosen is None:
            raise ValueError(f"nothing tells whether {metric} is better low or high. Set mode to min or max.")
        return cls(metric, chosen)

    @classmethod
    def of_config(cls, config: Mapping[str, Any], mode: Mode = "auto") -> "Monitor":
        """The monitor of a run's `checkpoint` callback. A `mode` other than `auto` replaces its own."""
        callback = config.get("callbacks", {}).get("checkpoint", {})
        return cls.of(callback.get("monitor", "val/loss"), callback.get("mode", "auto") if mode == "auto" else mode)

    def value(self, metrics: Mapping[str, Any]) -> float | None:
        """The metric, if it is there and finite."""
        value = metrics.get(self.metric)
        return float(value) if value is not None and math.isfinite(value) else None

    def beats(self, value: float, other: float | None, by: float = 0.0) -> bool:
        return other is None or (value < other - by if self.mode == "min" else value > other + by)

    def best_step(self, metrics_by_step: Mapping[int, Mapping[str, Any]]) -> int | None:
        """Returns the step with the best value, and of equally good steps the first."""
        steps = [step for step in sorted(metrics_by_step) if self.value(metrics_by_step[step]) is not None]
        best = min if self.mode == "min" else max
        return best(steps, key=lambda step: metrics_by_step[step][self.metric], default=None)


def usual_mode(metric: str) -> Literal["min", "max"] | None:
    return next((mode for mode, pattern in _USUAL_MODES.items() if re.search(pattern, metric)), None)
