"""SwiGLU. The first half of the last axis is the gate. The backward pass keeps nothing but the input."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.model.ops.function import Function
from framework.model.ops.fusion import fused

SwiGLU = Callable[[Tensor], Tensor]


def reference(gate_up: Tensor) -> Tensor:
    return _InPlaceSwiGLU.run(gate_up)


def fast(gate_up: Tensor) -> Tensor:
    return _FusedSwiGLU.run(gate_up)


class _InPlaceSwiGLU(Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        for_gate_up = torch.empty_like(gate_up)
        (gate, up), (for_gate, for_up) = gate_up.chunk(2, dim=-1), for_gate_up.chunk(2, dim=-1)
        torch.ops.aten.silu.out(gate, out=for_up).mul_(gradient)
        torch.ops.aten.silu_backward.grad_input(torch.mul(gradient, up, out=for_gate), gate, grad_input=for_gate)
        return for_gate_up


class _FusedSwiGLU(Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return _forward(gate_up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _backward(gradient, *ctx.saved_tensors)


@fused
def _forward(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(gate_up.dtype)


@fused
def _backward(gradient: Tensor, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    sigmoid = gate.sigmoid()
    for_gate, for_up = gradient * up * sigmoid * (1 + gate * (1 - sigmoid)), gradient * gate * sigmoid
    return torch.cat([for_gate.to(gate_up.dtype), for_up.to(gate_up.dtype)], dim=-1)
