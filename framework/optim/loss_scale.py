"""Dynamic loss scaling for fp16, by the rule of `torch.amp.GradScaler`. It runs on the leader alone."""

import math
from collections.abc import Mapping
from typing import Any

from framework.config.settings import PrecisionSettings


class LossScaler:
    """Keeps the loss scale of fp16. Under any other precision the scale stays 1, and nothing is an overflow."""

    def __init__(self, precision: PrecisionSettings) -> None:
        self._settings = precision.loss_scale
        self._active = precision.dtype == "float16"
        self.scale = self._settings.initial if self._active else 1.0
        self._good_steps = 0

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "good_steps": self._good_steps} if self._active else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._active and state:
            self.scale = state["scale"]
            self._good_steps = state["good_steps"]

    def overflowed(self, norm: float) -> bool:
        """Whether the step overflowed. At the minimum scale, a non-finite norm is left to the clipping policy."""
        return self._active and not math.isfinite(norm) and self.scale > self._settings.minimum

    def update(self, norm: float) -> dict[str, float]:
        """Sets the next step's scale. Returns this step's metrics."""
        if not self._active:
            return {}
        metrics = {"precision/loss_scale": self.scale, "precision/overflow": int(self.overflowed(norm))}
        self._good_steps = self._good_steps + 1 if math.isfinite(norm) else 0
        if self.overflowed(norm):
            self.scale = max(self.scale / 2, self._settings.minimum)
        elif self._good_steps >= self._settings.growth_interval:
            self.scale *= 2
            self._good_steps = 0
        return metrics
