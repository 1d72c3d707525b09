"""Gradient clipping by z-score."""

import math
import statistics
from dataclasses import dataclass

from framework.config.settings import Count, Positive
from framework.optim.clipping.moments import Moments, fields_of
from framework.optim.clipping.policy import AdaptiveGradClipInfo, BuiltInPolicy, StepSummary


@dataclass
class ZClip(BuiltInPolicy):
    """ZClip (Kumar et al. 2025): the further out a norm lies, the closer to the mean it is pulled.

    `max_norm` is a hard cap on top, which does not enter the statistics.
    """

    warmup_steps: Count
    z_threshold: Positive

    def _decide(self, step: StepSummary) -> AdaptiveGradClipInfo:
        norm = step.norm
        threshold = None
        if self._moments is not None:
            mean = self._moments.mean
            sigma = self._moments.sigma
            threshold = mean + self.z_threshold * sigma
            if threshold < norm < math.inf:
                threshold = mean + (self.z_threshold * sigma) ** 2 / (norm - mean)  # m + sigma t^2 / z
            if math.isfinite(norm):
                self._moments.move(min(norm, threshold), 1 - self.ema_decay)
        elif math.isfinite(norm):
            self._warmup.append(norm)
            if len(self._warmup) >= self.warmup_steps:
                self._moments = Moments(statistics.fmean(self._warmup), statistics.pvariance(self._warmup))
        lowest = min((limit for limit in (threshold, self.max_norm) if limit is not None), default=None)
        return AdaptiveGradClipInfo(norm, lowest, **fields_of(self._moments))
