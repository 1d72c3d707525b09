"""Gradient clipping policies. Nothing here imports torch."""

from framework.optim.clipping.adagc import AdaGC
from framework.optim.clipping.adaptive import Adaptive
from framework.optim.clipping.autoclip import AutoClip
from framework.optim.clipping.fixed import Fixed, NoClipping
from framework.optim.clipping.policy import AdaptiveGradClipInfo, ClipPolicy, StepSummary
from framework.optim.clipping.reference import Reference
from framework.optim.clipping.skip_step import SkipStep
from framework.optim.clipping.tensorwise import Tensorwise
from framework.optim.clipping.zclip import ZClip

__all__ = [
    "AdaGC",
    "Adaptive",
    "AdaptiveGradClipInfo",
    "AutoClip",
    "ClipPolicy",
    "Fixed",
    "NoClipping",
    "Reference",
    "SkipStep",
    "StepSummary",
    "Tensorwise",
    "ZClip",
]
