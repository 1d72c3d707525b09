"""Gradient clipping policies. Nothing here imports torch."""

from framework.optim.clipping.adaptive import Adaptive
from framework.optim.clipping.fixed import Fixed, NoClipping
from framework.optim.clipping.policy import AdaptiveGradClipInfo, ClipPolicy
from framework.optim.clipping.reference import Reference
from framework.optim.clipping.zclip import ZClip

__all__ = ["Adaptive", "AdaptiveGradClipInfo", "ClipPolicy", "Fixed", "NoClipping", "Reference", "ZClip"]
