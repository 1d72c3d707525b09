"""The skipping of outlying steps, as in OLMo 2 (arXiv 2501.00656)."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from framework.config.settings import Positive
from framework.optim.clipping.policy import AdaptiveGradClipInfo, BuiltInPolicy, StepSummary

_AtLeastTwo = Annotated[int, Field(ge=2, strict=True)]


@dataclass
class SkipStep(BuiltInPolicy):
    """Drops a step whose loss or norm is far above those of the last steps, and clips the others at `max_norm`.

    A dropped step enters the window too, so a lasting rise is soon accepted.
    """

    window: _AtLeastTwo
    warmup_steps: _AtLeastTwo
    sigmas: Positive

    _STATE = *BuiltInPolicy._STATE, "losses", "norms"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.warmup_steps > self.window:
            raise ValueError(f"warmup_steps={self.warmup_steps} must be at most window={self.window}.")
        self._losses: list[float] = []
        self._norms: list[float] = []

    def _decide(self, step: StepSummary) -> AdaptiveGradClipInfo:
        is_outlier = step.loss > self._limit(self._losses) or step.norm > self._limit(self._norms)
        for history, value in (self._losses, step.loss), (self._norms, step.norm):
            if math.isfinite(value):
                history[:] = [*history, value][-self.window :]
        return AdaptiveGradClipInfo(
            step.norm, self.max_norm, is_outlier and self._may_drop(), extreme_error_flag=is_outlier
        )

    def _limit(self, history: Sequence[float]) -> float:
        if len(history) < self.warmup_steps:
            return math.inf
        return statistics.fmean(history) + self.sigmas * statistics.stdev(history)
