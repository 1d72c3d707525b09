import math
from dataclasses import dataclass
from typing import Any


@dataclass
class Moments:
    """A moving mean and variance of the norm."""

    mean: float
    variance: float
    squared_deviation: float = 0.0

    @property
    def sigma(self) -> float:
        return math.sqrt(self.variance)

    def move(self, norm: float, weight: float) -> None:
        """The mean moves first, and the deviation is taken from the new one."""
        self.mean += weight * (norm - self.mean)
        self.squared_deviation = (norm - self.mean) ** 2
        self.variance += weight * (self.squared_deviation - self.variance)


def fields_of(moments: Moments | None) -> dict[str, Any]:
    """Under their names in `AdaptiveGradClipInfo`."""
    if moments is None:
        return {}
    return {
        "moving_avg_max_grad_norm": moments.mean,
        "moving_avg_max_grad_norm_var": moments.variance,
        "max_grad_norm_var": moments.squared_deviation,
    }
