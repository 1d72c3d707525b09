"""RMSNorm over the last axis. It computes in the gain's dtype or a wider one, and returns `dtype`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.model.ops.function import Function
from framework.model.ops.fusion import fused

RMSNorm = Callable[[Tensor, Tensor, float, torch.dtype], Tensor]


def reference(inputs: Tensor, gain: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    inputs = inputs.to(gain.dtype)
    if inputs.is_cpu and inputs.dtype.itemsize > 2:
        return _CpuRMSNorm.run(inputs, gain, eps).to(dtype)
    return F.rms_norm(inputs, gain.shape, gain, eps).to(dtype)


def fast(inputs: Tensor, gain: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    return _FusedRMSNorm.run(inputs, gain, eps, dtype)


class _CpuRMSNorm(Function):
    """RMSNorm for the CPU, where torch has no kernel for it and autograd would save each intermediate result."""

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


class _FusedRMSNorm(Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, gain: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        outputs, scales = _forward(inputs, gain, eps, dtype)
        ctx.save_for_backward(inputs, gain, scales)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        inputs, gain, scales = ctx.saved_tensors
        return *_backward(gradient, inputs, gain, scales, ctx.needs_input_grad[1]), None, None


def inverse_rms(inputs: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(inputs.float().square().mean(dim=-1, keepdim=True) + eps)


def gradients(
    gradient: Tensor, inputs: Tensor, gain: Tensor, scales: Tensor, gain_learns: bool
) -> tuple[Tensor, Tensor | None]:
    """The backward pass as a formula, for the compiler. `scales` are the `inverse_rms`."""
    normalized = inputs * scales
    slopes = gradient.float() * gain
    for_inputs = (slopes - normalized * (slopes * normalized).mean(dim=-1, keepdim=True)) * scales
    return for_inputs.to(inputs.dtype), (gradient * normalized).flatten(0, -2).sum(dim=0) if gain_learns else None


@fused
def _forward(inputs: Tensor, gain: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scales = inverse_rms(inputs, eps)
    return (inputs * scales * gain).to(dtype), scales


_backward = fused(gradients, reduces_rows=True)
