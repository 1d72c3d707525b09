"""The optimizer step on gradients divided by a number, which both clips and unscales them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Adam, AdamW, Optimizer

OptimizerStep = Callable[[Optimizer, float], None]


def reference(optimizer: Optimizer, divisor: float) -> None:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    if divisor != 1 and gradients:
        torch._foreach_div_(gradients, divisor)
    optimizer.step()


def fast(optimizer: Any, divisor: float) -> None:
    """Lets fused Adam divide as it reads, as it does for `GradScaler`. A subclass may expect divided gradients."""
    first = next((weight for group in optimizer.param_groups for weight in group["params"]), None)
    if divisor == 1 or first is None or type(optimizer) not in (Adam, AdamW) or not optimizer.defaults["fused"]:
        reference(optimizer, divisor)
        return
    optimizer.grad_scale = torch.full((), divisor, dtype=torch.float64, device=first.device).float()  # which may be inf
    optimizer.step()
    del optimizer.grad_scale
