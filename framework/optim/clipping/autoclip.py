"""AutoClip, which clips at a percentile of the norms so far (Seetharaman et al. 2020, arXiv 2007.14469)."""

import bisect
import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from framework.optim.clipping.policy import AdaptiveGradClipInfo, BuiltInPolicy, StepSummary


@dataclass
class AutoClip(BuiltInPolicy):
    """Clips at a percentile of all norms, this step's included. A norm of zero is left out."""

    percentile: Annotated[float, Field(ge=0, le=100)]

    _STATE = *BuiltInPolicy._STATE, "norms"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._norms: list[float] = []

    def _decide(self, step: StepSummary) -> AdaptiveGradClipInfo:
        if not 0 < step.norm < math.inf:
            return AdaptiveGradClipInfo(step.norm)
        bisect.insort(self._norms, step.norm)
        place = self.percentile / 100 * (len(self._norms) - 1)
        below = self._norms[math.floor(place)]
        above = self._norms[math.ceil(place)]
        return AdaptiveGradClipInfo(step.norm, below + (above - below) * (place % 1))
