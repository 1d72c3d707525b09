"""The three matmuls of a linear layer. Inputs and gradients have one row per token."""

import functools
from typing import Any, Protocol

import torch
from torch import Tensor

from framework.system.devices import autocast


class LinearKernel(Protocol):
    """The forward pass, the input gradient and the weight gradient of a linear layer."""

    def prepare(self, weight: Tensor, dtype: torch.dtype) -> Any:
        """Returns the copy of a weight that `forward` and `input_gradient` take, valid until the weight changes."""

    def forward(self, inputs: Tensor, weight: Any, bias: Tensor | None) -> Tensor: ...

    def input_gradient(self, gradient: Tensor, weight: Any) -> Tensor: ...

    def weight_gradient(self, gradient: Tensor, inputs: Tensor, total: Tensor, accumulate: bool) -> None:
        """Adds the weight gradient to `total`, which is in fp32, or overwrites `total` unless `accumulate`."""


class DenseLinear(LinearKernel):
    """A `LinearKernel` of plain matmuls in the dtype of the inputs."""

    def prepare(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return weight.detach().to(dtype)

    def forward(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.matmul(inputs, weight.T, bias)

    def input_gradient(self, gradient: Tensor, weight: Tensor) -> Tensor:
        return self.matmul(gradient, weight)

    def weight_gradient(self, gradient: Tensor, inputs: Tensor, total: Tensor, accumulate: bool) -> None:
        if inputs.dtype == total.dtype:
            torch.addmm(total, gradient.T, inputs, beta=int(accumulate), out=total)
        else:
            (total.add_ if accumulate else total.copy_)(gradient.T @ inputs)

    def matmul(self, left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        return torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)


class _FastLinear(DenseLinear):
    """Accumulates a weight gradient in fp32 within the matmul, so that it is never rounded and needs no extra pass.

    A CPU without instructions for the dtype multiplies the same rounded values in fp32, several times as fast.
    """

    def weight_gradient(self, gradient: Tensor, inputs: Tensor, total: Tensor, accumulate: bool) -> None:
        if _is_emulated(inputs):
            gradient, inputs = gradient.float(), inputs.float()
        if inputs.dtype == total.dtype or inputs.is_cpu:  # A CPU's matmul has no `out_dtype`.
            super().weight_gradient(gradient, inputs, total, accumulate)
        else:
            torch.addmm(total, gradient.T, inputs, out_dtype=total.dtype, beta=int(accumulate), out=total)

    def matmul(self, left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        if not _is_emulated(left):
            return super().matmul(left, right, bias, out)
        with autocast(left.device, None):
            product = super().matmul(left.float(), right.float(), None if bias is None else bias.float())
        return product.to(left.dtype) if out is None else out.copy_(product)


def _is_emulated(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in _emulated_dtypes()


@functools.cache
def _emulated_dtypes() -> list[torch.dtype]:
    """The dtypes for which this CPU has no matmul instructions."""
    needs = {
        torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
        torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
    }
    return [dtype for dtype, names in needs.items() if not any(map(torch.cpu.get_capabilities().get, names))]


reference, fast = DenseLinear(), _FastLinear()
