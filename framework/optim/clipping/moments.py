"""The moving statistics that the adaptive clipping policies share."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass
class Moments:
    """An exponential moving mean and variance of the gradient norm."""

    mean: float
    variance: float
    squared_deviation: float = 0.0

    @property
    def sigma(self) -> float:
        return math.sqrt(self.variance)

    def move(self, norm: float, weight: float) -> None:
        """Moves the mean towards `norm`, then the variance towards the squared deviation from the new mean."""
        self.mean += weight * (norm - self.mean)
        self.squared_deviation = (norm - self.mean) ** 2
        self.variance += weight * (self.squared_deviation - self.variance)


def fields_of(moments: Moments | None) -> dict[str, Any]:
    """Returns the moments as keyword arguments of `AdaptiveGradClipInfo`."""
    if moments is None:
        return {}
    return {
        "moving_avg_max_grad_norm": moments.mean,
        "moving_avg_max_grad_norm_var": moments.variance,
        "max_grad_norm_var": moments.squared_deviation,
    }
