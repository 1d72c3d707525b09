"""The summed cross-entropy of a block of logits, whose columns may be sharded over tensor-parallel ranks."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from framework.model.ops.fusion import fused

AllReduce = Callable[[Tensor, Any], Tensor]
"""Reduces a tensor in place over the ranks that share the vocabulary, by a `ReduceOp`, and returns it."""


class CrossEntropy(Protocol):
    def __call__(self, logits: Tensor, targets: Tensor, scale: float | None, all_reduce: AllReduce) -> Tensor:
        """Returns the sum in float64, and overwrites `logits`: given a `scale`, with the gradient of that multiple.

        `targets` is positions x 1, and counts from this rank's first column. Those of other ranks are out of range.
        """


def reference(logits: Tensor, targets: Tensor, scale: float | None, all_reduce: AllReduce) -> Tensor:
    columns, ours = _own_columns(logits, targets)
    values = logits.float()
    values -= all_reduce(values.amax(dim=1, keepdim=True), ReduceOp.MAX)
    wanted = values.gather(1, columns) * ours
    wanted, totals = all_reduce(torch.stack([wanted, values.exp_().sum(dim=1, keepdim=True)]), ReduceOp.SUM)
    if scale is not None:
        logits.copy_(values.mul_(scale / totals).scatter_add_(1, columns, ours * -scale))
    return (totals.log() - wanted).sum(dtype=torch.float64)


def fast(logits: Tensor, targets: Tensor, scale: float | None, all_reduce: AllReduce) -> Tensor:
    """It makes no copy of the logits in fp32."""
    columns, ours = _own_columns(logits, targets)
    own_largest, own_totals = _softmax_terms(logits)
    largest = all_reduce(own_largest.clone(), ReduceOp.MAX)
    terms = [(logits.gather(1, columns) - largest) * ours, own_totals * (own_largest - largest).exp()]
    wanted, totals = all_reduce(torch.stack(terms), ReduceOp.SUM)
    if scale is not None:  # As a number, each new scale would be compiled for.
        _write_gradient(logits, targets, largest, 1 / totals, largest.new_full((), scale))
    return (totals.log() - wanted).sum(dtype=torch.float64)


def _own_columns(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's column, or 0, and whether this rank has it."""
    ours = (targets >= 0) & (targets < logits.shape[1])
    return targets * ours, ours


@fused
def _softmax_terms(logits: Tensor) -> tuple[Tensor, Tensor]:
    values = logits.float()
    largest = values.amax(dim=1, keepdim=True)
    return largest, (values - largest).exp().sum(dim=1, keepdim=True)


@fused
def _write_gradient(logits: Tensor, targets: Tensor, largest: Tensor, reciprocals: Tensor, scale: Tensor) -> None:
    probabilities = (logits.float() - largest).exp() * reciprocals
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    logits.copy_(torch.where(is_target, probabilities - 1, probabilities) * scale)
