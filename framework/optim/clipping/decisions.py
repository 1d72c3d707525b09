"""Checks a policy's decision, and turns it into metrics. A run and a replay both do that."""

import math
from collections.abc import Sequence

from framework.errors import UserError
from framework.optim.clipping.policy import AdaptiveGradClipInfo, ClipPolicy, StepSummary


def checked_decision(policy: ClipPolicy, step: StepSummary) -> AdaptiveGradClipInfo:
    decision = policy.decide_step(step)
    for name, clip_coef in decision.tensor_clip_coefs.items():
        if name not in step.tensor_norms or not clip_coef > 0:
            raise UserError(
                f"{type(policy).__name__} divides {name} by {clip_coef}. The name must be one of step.tensor_norms, "
                "which takes wants_tensor_norms = True, and the divisor must be positive."
            )
    return decision


def decision_metrics(decision: AdaptiveGradClipInfo, step: StepSummary, norm_type: float) -> dict[str, float]:
    """Returns a decision's metrics. If tensors have own divisors, `clip/clip_coef` is how much the norm has shrunk."""
    metrics = decision.metrics()
    clip_coefs = decision.tensor_clip_coefs
    if step.tensor_norms:
        metrics["clip/clipped_tensors"] = len(clip_coefs)
    if clip_coefs:
        norms = [norm / clip_coefs.get(name, 1) / decision.clip_coef for name, norm in step.tensor_norms.items()]
        metrics["clip/max_grad_norm_after_clip"] = after = total_norm(norms, norm_type)
        metrics["clip/clip_coef"] = step.norm / after if after else math.inf
    return metrics


def total_norm(norms: Sequence[float], norm_type: float = 2) -> float:
    """The norm of a vector, from the norms of its shards."""
    if any(map(math.isnan, norms)):
        return math.nan
    largest = max(map(abs, norms))
    if largest in (0, math.inf) or norm_type == math.inf:
        return largest
    return largest * sum((abs(norm) / largest) ** norm_type for norm in norms) ** (1 / norm_type)
