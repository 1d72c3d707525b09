"""Global clipping followed by clipping of each tensor. It is the default policy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from framework.config.settings import Positive
from framework.optim.clipping.adagc import AdaGC
from framework.optim.clipping.adaptive import Adaptive
from framework.optim.clipping.moments import fields_of
from framework.optim.clipping.policy import AdaptiveGradClipInfo, StepSummary


@dataclass
class Tensorwise(Adaptive):
    """Clips at the lower of `max_norm` and the adaptive threshold, and then applies AdaGC's rule to what is left.

    An extreme step is clipped and not dropped, so only norms that are not finite can stop a run, as under `Fixed`.
    An adapter, and any tensor whose first gradient is zero, gets the global clipping alone: its gradient grows for a
    long time, so its first norms say nothing of what is healthy.
    """

    relative_threshold: Positive

    def __post_init__(self) -> None:
        super().__post_init__()
        self._by_tensor = AdaGC(
            self.ema_decay, None, self.norm_type, self.patience, self.warmup_steps, self.relative_threshold
        )
        self._exempt: set[str] = set()
        self.wants_tensor_norms = self._by_tensor.wants_tensor_norms

    def _decide(self, step: StepSummary) -> AdaptiveGradClipInfo:
        if not self._accepted and 0 < step.norm < math.inf:
            self._exempt = {name for name, norm in step.tensor_norms.items() if norm == 0 or ".lora_" in name}
        adaptive = super()._decide(step)
        threshold = min((limit for limit in (adaptive.max_norm, self.max_norm) if limit is not None), default=None)
        clip_coef = AdaptiveGradClipInfo(step.norm, threshold).clip_coef
        left = {name: norm / clip_coef for name, norm in step.tensor_norms.items() if name not in self._exempt}
        by_tensor = self._by_tensor.decide_step(StepSummary(step.norm / clip_coef, step.loss, left))
        return AdaptiveGradClipInfo(
            step.norm,
            threshold,
            extreme_error_flag=adaptive.extreme_error_flag,
            tensor_clip_coefs=by_tensor.tensor_clip_coefs,
            **fields_of(self._moments),
        )

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"by_tensor": self._by_tensor.state_dict(), "from_zero": sorted(self._exempt)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._by_tensor.load_state_dict(state["by_tensor"])
        self._exempt = set(state["from_zero"])
