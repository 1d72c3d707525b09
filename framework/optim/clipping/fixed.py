"""Gradient clipping at a fixed norm, and no clipping."""

from framework.optim.clipping.policy import AdaptiveGradClipInfo, BuiltInPolicy, StepSummary


class Fixed(BuiltInPolicy):
    """Clips the global gradient norm at `max_norm`."""

    def _decide(self, step: StepSummary) -> AdaptiveGradClipInfo:
        return AdaptiveGradClipInfo(step.norm, self.max_norm)


class NoClipping(Fixed):
    """Never clips. It still drops an update that is not finite, which would destroy the weights."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.max_norm = None
