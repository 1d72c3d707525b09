"""Learning-rate schedules, which give each step's rate as a fraction of `optimizer.lr`."""

import abc
import math
from dataclasses import dataclass

from framework.config.settings import CountOrZero, Fraction
from framework.errors import UserError


class LrSchedule(abc.ABC):
    """A learning-rate schedule. It has no state, so a resumed run needs only its step."""

    @abc.abstractmethod
    def factor(self, step: int, total_steps: int) -> float:
        """Returns the learning rate of `step`, which counts from 1, as a fraction of `optimizer.lr`."""


def checked_factor(schedule: LrSchedule, step: int, total_steps: int) -> float:
    factor = schedule.factor(step, total_steps)
    if not 0 <= factor < math.inf:
        raise UserError(
            f"{type(schedule).__name__} gives step {step} a factor of {factor}. It must be 0 or more, and finite."
        )
    return factor


@dataclass(frozen=True)
class WarmupThenDecay(LrSchedule):
    """A linear warm-up, then a decay from the full rate to `final_fraction` of it."""

    warmup_steps: CountOrZero | None
    warmup_fraction: Fraction
    final_fraction: Fraction

    def factor(self, step: int, total_steps: int) -> float:
        """The decay ends just after the last step, so that none is wasted."""
        warmup = math.ceil(self.warmup_fraction * total_steps) if self.warmup_steps is None else self.warmup_steps
        if step <= warmup:
            return step / warmup
        progress = (step - 1 - warmup) / (total_steps - warmup)
        return 1 - (1 - self.final_fraction) * (1 - self._remaining(progress))

    @abc.abstractmethod
    def _remaining(self, progress: float) -> float:
        """Returns the fraction of the decay that is still to come."""


class Constant(WarmupThenDecay):
    def _remaining(self, progress: float) -> float:
        return 1.0


class Linear(WarmupThenDecay):
    def _remaining(self, progress: float) -> float:
        return 1 - progress


class Cosine(WarmupThenDecay):
    def _remaining(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class WarmupStableDecay(WarmupThenDecay):
    """Keeps the full rate, and decays linearly over the last `decay_fraction` of the steps after the warm-up."""

    decay_fraction: Fraction

    def _remaining(self, progress: float) -> float:
        return min(1.0, (1 - progress) / self.decay_fraction) if self.decay_fraction else 1.0
