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
    return _SwiGLU.run(gate_up, _forward_in_place, _backward_in_place)


def fast(gate_up: Tensor) -> Tensor:
    return _SwiGLU.run(gate_up, _forward, _backward)


class _SwiGLU(Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, forward: SwiGLU, backward: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.input_gradient = backward
        return forward(gate_up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.input_gradient(gradient, *ctx.saved_tensors), None, None


def _forward_in_place(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


def _backward_in_place(gradient: Tensor, gate_up: Tensor) -> Tensor:
    for_gate_up = torch.empty_like(gate_up)
    gate, up = gate_up.chunk(2, dim=-1)
    for_gate, for_up = for_gate_up.chunk(2, dim=-1)
    torch.ops.aten.silu.out(gate, out=for_up).mul_(gradient)
    torch.ops.aten.silu_backward.grad_input(torch.mul(gradient, up, out=for_gate), gate, grad_input=for_gate)
    return for_gate_up


@fused
def _forward(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(gate_up.dtype)


@fused
def _backward(gradient: Tensor, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    sigmoid = gate.sigmoid()
    for_gate = gradient * up * sigmoid * (1 + gate * (1 - sigmoid))
    for_up = gradient * gate * sigmoid
    return torch.cat([for_gate.to(gate_up.dtype), for_up.to(gate_up.dtype)], dim=-1)
