"""Replays a clipping policy on the norms that a run has logged."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from framework.optim.clipping import ClipPolicy, StepSummary
from framework.optim.clipping.decisions import checked_decision, decision_metrics
from framework.runs.tensor_log import TensorStep


@dataclass(frozen=True)
class Replay:
    """What a policy would have decided, had its decisions changed no later gradient."""

    metrics: list[dict[str, Any]]
    """The run's rows, with this policy's `clip/` metrics in place of its own."""
    tensor_steps: dict[int, TensorStep]
    stopped_at: int | None
    """The step at which the policy would have ended the run. The replay ends there too."""
    cap: float | None
    """The policy's `max_norm`, if it has one."""


def replay(policy: ClipPolicy, metrics: Sequence[Mapping[str, Any]], tensor_steps: Mapping[int, TensorStep]) -> Replay:
    """Gives the policy each logged step, except for fp16 overflows, which never reach a policy."""
    rows = []
    tensors = {}
    cap = getattr(policy, "max_norm", None)
    for row in (row for row in metrics if "clip/max_grad_norm" in row and not row.get("precision/overflow")):
        norm, loss = (math.nan if row[name] is None else row[name] for name in ("clip/max_grad_norm", "train/loss"))
        step = StepSummary(norm, loss, tensor_steps[row["step"]].norms if policy.wants_tensor_norms else {})
        decision = checked_decision(policy, step)
        others = {name: value for name, value in row.items() if not name.startswith("clip/")}
        rows.append(others | decision_metrics(decision, step, policy.norm_type))
        if step.tensor_norms:
            tensors[row["step"]] = TensorStep(dict(step.tensor_norms), dict(decision.tensor_clip_coefs))
        if policy.stop_reason():
            return Replay(rows, tensors, row["step"], cap)
    return Replay(rows, tensors, None, cap)
