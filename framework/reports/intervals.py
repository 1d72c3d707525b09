"""The mean of a few seeds, with its spread and its confidence interval."""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    """The mean, spread and confidence interval of some values, one from each seed."""

    values: Sequence[float]

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def spread(self) -> float | None:
        """The sample standard deviation, which takes two values."""
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's confidence interval of the mean."""
        if self.mean is None or self.spread is None:
            return None
        margin = t_quantile(len(self.values) - 1) * self.spread / math.sqrt(len(self.values))
        return self.mean - margin, self.mean + margin


@functools.cache
def t_quantile(degrees: int) -> float:
    """The t within which a Student variable lies with the probability `CONFIDENCE`.

    With t = sqrt(degrees) tan(angle), the density is proportional to cos(angle) to the power of degrees - 1.
    """
    angles = np.linspace(0, math.pi / 2, 100_001)
    density = np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1)
    return math.sqrt(degrees) * math.tan(np.interp(CONFIDENCE, density.cumsum() / density.sum(), angles[1:]))
