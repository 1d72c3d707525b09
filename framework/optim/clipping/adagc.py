"""AdaGC, which clips each tensor by its own history (Wang et al. 2025, arXiv 2502.11034)."""

import math
from dataclasses import dataclass

from framework.config.settings import Count, Positive
from framework.optim.clipping.policy import AdaptiveGradClipInfo, BuiltInPolicy, StepSummary


@dataclass
class AdaGC(BuiltInPolicy):
    """Clips each tensor at `relative_threshold` times a moving mean of its clipped norms.

    The warm-up clips globally at `max_norm`, and starts each mean at the least clipped norm. A norm of zero, as of an
    idle expert or of LoRA's A at the first step, is left out: from a mean of zero, a tensor would never learn again.
    """

    warmup_steps: Count
    relative_threshold: Positive

    _STATE = *BuiltInPolicy._STATE, "means"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.wants_tensor_norms = self.ema_decay > 0
        self._means: dict[str, float] = {}

    def _decide(self, step: StepSummary) -> AdaptiveGradClipInfo:
        at_max_norm = AdaptiveGradClipInfo(step.norm, self.max_norm)
        if not math.isfinite(step.norm):
            return at_max_norm
        self._accepted += 1
        norms = {name: norm for name, norm in step.tensor_norms.items() if norm > 0}
        if self._accepted <= self.warmup_steps:
            for name, norm in norms.items():
                self._means[name] = min(self._means.get(name, math.inf), norm / at_max_norm.clip_coef)
            return at_max_norm

        clip_coefs = {}
        for name, norm in norms.items():
            mean = self._means.get(name, norm / at_max_norm.clip_coef)
            clipped = min(norm, self.relative_threshold * mean)
            self._means[name] = mean + (1 - self.ema_decay) * (clipped - mean)
            clip_coefs[name] = norm / clipped
        return AdaptiveGradClipInfo(step.norm, tensor_clip_coefs=clip_coefs)
