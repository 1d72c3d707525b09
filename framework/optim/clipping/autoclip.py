"""AutoClip, which clips at a percentile of the norms so far (Seetharaman et al. 2020, arXiv 2007.14469)."""

import bisect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from framework.optim.clipping.policy import AdaptiveGradClipInfo, BuiltInPolicy, StepSummary


@dataclass
class AutoClip(BuiltInPolicy):
    """Clips at a percentile of all norms, this step's included. A norm of zero is left out."""

    percentile: Annotated[float, Field(ge=0, le=100)]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._sorted: list[float] = []

    def _decide(self, step: StepSummary) -> AdaptiveGradClipInfo:
        if not 0 < step.norm < math.inf:
            return AdaptiveGradClipInfo(step.norm)
        bisect.insort(self._sorted, step.norm)
        place = self.percentile / 100 * (len(self._sorted) - 1)
        below = self._sorted[math.floor(place)]
        above = self._sorted[math.ceil(place)]
        return AdaptiveGradClipInfo(step.norm, below + (above - below) * (place % 1))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"norms": self._sorted}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._sorted = list(state["norms"])
