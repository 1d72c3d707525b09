"""RMSNorm over the last axis. It computes in the gain's dtype or a wider one, and returns `dtype`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.model.ops.fusion import fused

RMSNorm = Callable[[Tensor, Tensor, float, torch.dtype], Tensor]


def reference(inputs: Tensor, gain: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    inputs = inputs.to(gain.dtype)
    if inputs.is_cpu and inputs.dtype.itemsize > 2:
        return _CpuRMSNorm.apply(inputs, gain, eps).to(dtype)
    return F.rms_norm(inputs, gain.shape, gain, eps).to(dtype)


def fast(inputs: Tensor, gain: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    return _FusedRMSNorm.apply(inputs.reshape(-1, len(gain)).contiguous(), gain, eps, dtype).view(inputs.shape)


class _CpuRMSNorm(torch.autograd.Function):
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


class _FusedRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, gain: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        outputs, scales = _forward(rows, gain, eps, dtype)
        ctx.save_for_backward(rows, gain, scales)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        rows, gain, scales = ctx.saved_tensors
        return *_backward(gradient, rows, gain, scales, ctx.needs_input_grad[1]), None, None


@fused
def _forward(rows: Tensor, gain: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scales = torch.rsqrt(rows.float().square().mean(dim=1, keepdim=True) + eps)
    return (rows * scales * gain).to(dtype), scales


@fused
def _backward(
    gradient: Tensor, rows: Tensor, gain: Tensor, scales: Tensor, gain_learns: bool
) -> tuple[Tensor, Tensor | None]:
    normalized, slopes = rows * scales, gradient.float() * gain
    for_rows = (slopes - normalized * (slopes * normalized).mean(dim=1, keepdim=True)) * scales
    return for_rows.to(rows.dtype), (gradient * normalized).sum(dim=0) if gain_learns else None
