"""Learning-rate schedules, which give each step's rate as a fraction of `optimizer.lr`."""

import abc
import math
from dataclasses import dataclass

from framework.settings import CountOrZero, Fraction


@dataclass(frozen=True)
class LrSchedule(abc.ABC):
    """A learning-rate schedule: a linear warm-up, then a decay from the full rate to `final_fraction` of it."""

    warmup_steps: CountOrZero | None
    warmup_fraction: Fraction
    final_fraction: Fraction

    def factor(self, step: int, total_steps: int) -> float:
        """Returns the factor for `step`, from 1. The decay ends just after the last step, so that none is wasted."""
        warmup = math.ceil(self.warmup_fraction * total_steps) if self.warmup_steps is None else self.warmup_steps
        if step <= warmup:
            return step / warmup
        progress = (step - 1 - warmup) / (total_steps - warmup)
        return 1 - (1 - self.final_fraction) * (1 - self._remaining(progress))

    @abc.abstractmethod
    def _remaining(self, progress: float) -> float:
        """Returns the fraction of the decay that is still to come."""


class Constant(LrSchedule):
    def _remaining(self, progress: float) -> float:
        return 1.0


class Linear(LrSchedule):
    def _remaining(self, progress: float) -> float:
        return 1 - progress


class Cosine(LrSchedule):
    def _remaining(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2
