"""MindSpeed-MM's adaptive gradient clipping."""

import math
from dataclasses import dataclass

from framework.config.settings import Positive
from framework.optim.clipping.moments import Moments, fields_of
from framework.optim.clipping.policy import AdaptiveGradClipInfo, BuiltInPolicy, StepSummary


@dataclass
class Reference(BuiltInPolicy):
    """Clips by MindSpeed-MM's rule, which assumes norms under 1.

    Two faults of the original are fixed: an inverted test keeps it from ever scaling a gradient, and a NaN
    on the first step disables it permanently.
    """

    initial_factor: Positive
    initial_cap: Positive
    clip_sigmas: Positive
    extreme_sigmas: Positive
    extreme_floor: Positive

    def _decide(self, step: StepSummary) -> AdaptiveGradClipInfo:
        norm = step.norm
        if self._moments is None:
            if not math.isfinite(norm):
                return AdaptiveGradClipInfo(norm)
            self._moments = Moments(min(self.initial_factor * norm, self.initial_cap), 0.0)
            return AdaptiveGradClipInfo(norm, self._moments.mean, clip_coef=1.0, **fields_of(self._moments))

        threshold = self._moments.mean + self.clip_sigmas * self._moments.sigma
        extreme = norm > self._extreme_threshold()
        if norm <= threshold:
            self._moments.move(norm, 1 - self.ema_decay)
        return AdaptiveGradClipInfo(norm, threshold, extreme, extreme, **fields_of(self._moments))

    def _extreme_threshold(self) -> float:
        assert self._moments is not None
        return max(self._moments.mean + self.extreme_sigmas * self._moments.sigma, self.extreme_floor)

    def stop_reason(self) -> str | None:
        if len(self._dropped) < self.patience or not any(map(math.isfinite, self._dropped)):
            return super().stop_reason()
        return (
            f"{self._what_was_dropped()}. MindSpeed's rule calls any norm over {self._extreme_threshold():.3g} "
            "extreme. It assumes norms under 1, while healthy fine-tuning has norms of 2 to 10. "
            "optimizer/clip=adaptive works at any scale."
        )
