"""Gradient clipping at a moving mean of the global norm plus some sigmas."""

import math
import statistics
from dataclasses import dataclass

from framework.config.settings import Count, NonNegative, Positive
from framework.optim.clipping.moments import Moments, fields_of
from framework.optim.clipping.policy import AdaptiveGradClipInfo, BuiltInPolicy, StepSummary

_SIGMAS_PER_MAD = 1.4826  # of a normal distribution


@dataclass
class Adaptive(BuiltInPolicy):
    """Clips at a moving mean plus some sigmas, whatever the scale of the norms, and drops extreme steps.

    The warm-up uses the median and its absolute deviation, which one spike cannot move far. If extreme steps continue,
    it warms up again on them.
    """

    warmup_steps: Count
    warmup_factor: Positive
    clip_sigmas: Positive
    extreme_sigmas: Positive
    extreme_factor: Positive
    sigma_floor: NonNegative

    def _decide(self, step: StepSummary) -> AdaptiveGradClipInfo:
        norm = step.norm
        informative = 0 < norm < math.inf
        if self._moments is None or self._accepted < self.warmup_steps:
            if informative:
                self._warm_up(norm)
            threshold = self.warmup_factor * self._moments.mean if self._moments else None
            return AdaptiveGradClipInfo(norm, threshold, **fields_of(self._moments))

        mean = self._moments.mean
        sigma = max(self._moments.sigma, self.sigma_floor * mean)
        threshold = mean + self.clip_sigmas * sigma
        extreme = norm > max(mean + self.extreme_sigmas * sigma, self.extreme_factor * mean)
        if informative and extreme and not self._may_drop():
            self._warmup = [each for each in self._dropped if math.isfinite(each)]
            self._accepted = 0
            self._warm_up(norm)
            return AdaptiveGradClipInfo(norm, threshold, extreme_error_flag=True, **fields_of(self._moments))
        if informative and not extreme:
            self._accepted += 1
            # As Adam corrects its moments, so that the mean soon forgets the warm-up, whatever the decay.
            self._moments.move(min(norm, threshold), (1 - self.ema_decay) / (1 - self.ema_decay**self._accepted))
        return AdaptiveGradClipInfo(norm, threshold, extreme, extreme, **fields_of(self._moments))

    def _warm_up(self, norm: float) -> None:
        self._accepted += 1
        self._warmup.append(norm)
        median = statistics.median_low(self._warmup)  # Of two norms, the higher may be a spike.
        sigma = _SIGMAS_PER_MAD * statistics.median(abs(seen - median) for seen in self._warmup)
        self._moments = Moments(median, sigma**2, (norm - median) ** 2)
