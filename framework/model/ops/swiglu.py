"""SwiGLU. The first half of the last axis is the gate. The backward pass keeps nothing but the input."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.model.ops.fusion import fused

SwiGLU = Callable[[Tensor], Tensor]


def reference(both: Tensor) -> Tensor:
    return _InPlace.apply(both)


def fast(both: Tensor) -> Tensor:
    return _Fused.apply(both.flatten(0, -2)).unflatten(0, both.shape[:-1])


class _InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        gate, up = both.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (both,) = ctx.saved_tensors
        (gate, up), (for_gate, for_up) = both.chunk(2, dim=-1), (for_both := torch.empty_like(both)).chunk(2, dim=-1)
        torch.ops.aten.silu.out(gate, out=for_up).mul_(gradient)
        torch.ops.aten.silu_backward.grad_input(torch.mul(gradient, up, out=for_gate), gate, grad_input=for_gate)
        return for_both


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        return _forward(both)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _backward(gradient, *ctx.saved_tensors)


@fused
def _forward(both: Tensor) -> Tensor:
    gate, up = both.float().chunk(2, dim=1)
    return (F.silu(gate) * up).to(both.dtype)


@fused
def _backward(gradient: Tensor, both: Tensor) -> Tensor:
    gate, up = both.float().chunk(2, dim=1)
    sigmoid = gate.sigmoid()
    for_gate, for_up = gradient * up * sigmoid * (1 + gate * (1 - sigmoid)), gradient * gate * sigmoid
    return torch.cat([for_gate.to(both.dtype), for_up.to(both.dtype)], dim=1)
