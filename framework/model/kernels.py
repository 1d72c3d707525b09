"""What lies between the matrix products, with backward passes of our own.

Autograd would keep each intermediate result, and make a pass over memory for each. Every function here keeps its
input at most.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class RMSNorm(torch.autograd.Function):
    """For fp32 on the CPU, where torch has no kernel for it."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, gain: Tensor, eps: float) -> Tensor:
        scales = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square_().div_(len(gain)).add_(eps).rsqrt_()
        ctx.save_for_backward(inputs, gain, scales)
        return (inputs * scales).mul_(gain)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        inputs, gain, scales = ctx.saved_tensors
        products = (gradient * inputs).reshape(-1, len(gain))
        for_gain = products.T.mv(scales.flatten()) if ctx.needs_input_grad[1] else None
        along_inputs = products.mv(gain).view_as(scales) * scales.square() / len(gain)
        for_inputs = torch.mul(gradient, gain, out=products.view(inputs.shape))
        return for_inputs.addcmul_(inputs, along_inputs, value=-1).mul_(scales), for_gain, None


class SwiGLU(torch.autograd.Function):
    """The first half of the last axis is the gate."""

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


class Rotate(torch.autograd.Function):
    """Turns pairs of a head's first channels. Its gradient is turned back."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, pairs: tuple[slice, slice]) -> Tensor:
        """`cos` has an entry for each channel, and `sin` one for each pair. `pairs` are their first and second."""
        ctx.angles = cos, sin, pairs
        return _turned(heads, cos, sin, pairs, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin, pairs = ctx.angles
        return _turned(gradient, cos, sin, pairs, -1), None, None, None


def _turned(heads: Tensor, cos: Tensor, sin: Tensor, pairs: tuple[slice, slice], way: int) -> Tensor:
    (first, second), turned = pairs, heads * cos
    turned[..., first].addcmul_(heads[..., second], sin, value=-way)
    turned[..., second].addcmul_(heads[..., first], sin, value=way)
    return turned.to(heads.dtype)
