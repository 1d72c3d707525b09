"""The three matmuls of a linear layer in fp8, for inputs and outputs in bf16.

Each operand is rounded to E4M3, with one scale for each vector that the matmul sums over: a token, or a row or a
column of the weight. The scales come from the tensor at hand, so there is no history to save.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.model.ops.fusion import fused
from framework.model.ops.linear import LinearKernel, add_or_copy
from framework.system.devices import autocast

_E4M3 = torch.float8_e4m3fn
_ALIGNMENT = 16
"""The GPU's fp8 matmul needs every size but its number of rows to be a multiple of this."""
_MIN_ROWS = 272
"""On Hopper, cuBLAS has been reported to refuse wide matmuls of 256 rows or fewer."""
_MIN_SCALE = 2.0**-60
"""The scale of a row of zeros. The product of two scales is still a normal number."""


class Quantized(NamedTuple):
    """An fp8 matrix with its fp32 scales, which are rows x 1."""

    values: Tensor
    scales: Tensor


class QuantizedWeight(NamedTuple):
    """A weight quantized by rows for the forward pass and by columns for the backward, and its unpadded shape."""

    rows: Quantized
    columns: Quantized
    shape: torch.Size


@dataclass(frozen=True)
class Fp8Linear(LinearKernel):
    """A `LinearKernel` that quantizes its operands to fp8, with the given functions."""

    quantize_rows: Callable[[Tensor], tuple[Tensor, Tensor]]
    column_scales: Callable[[Tensor], Tensor]
    quantize_transposed: Callable[[Tensor, Tensor], Tensor]
    """Takes the scales as an argument, since a fused kernel would recompute them for each element."""
    multiply: Callable[[Quantized, Quantized, bool], Tensor]
    """Multiplies the first by the transpose of the second, into bf16. The flag allows fast accumulation."""

    def prepare(self, weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
        padded = _pad(_pad(weight.detach().to(dtype), axis=0), axis=1)  # Cast first, as ZeRO does.
        return QuantizedWeight(self._rows(padded), self._columns(padded), weight.shape)

    def forward(self, inputs: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        outputs = _unpad(self.multiply(self._rows(inputs), weight.rows, True), weight.shape[0])
        return outputs if bias is None else outputs.add_(bias)

    def input_gradient(self, gradient: Tensor, weight: QuantizedWeight) -> Tensor:
        return _unpad(self.multiply(self._rows(gradient), weight.columns, False), weight.shape[1])

    def weight_gradient(self, gradient: Tensor, inputs: Tensor, total: Tensor, accumulate: bool) -> None:
        product = self.multiply(self._columns(gradient), self._columns(inputs), False)
        add_or_copy(total, product[: total.shape[0], : total.shape[1]], accumulate)

    def _rows(self, matrix: Tensor) -> Quantized:
        return Quantized(*self.quantize_rows(_pad(matrix, axis=1)))

    def _columns(self, matrix: Tensor) -> Quantized:
        matrix = _pad(matrix, axis=1)
        scales = self.column_scales(matrix)
        return Quantized(self.quantize_transposed(matrix, scales), scales[:, None])


def _pad(matrix: Tensor, axis: int) -> Tensor:
    missing = -matrix.shape[axis] % _ALIGNMENT
    return F.pad(matrix, (0, missing) if axis else (0, 0, 0, missing)) if missing else matrix


def _unpad(matrix: Tensor, width: int) -> Tensor:
    return matrix if matrix.shape[1] == width else matrix[:, :width].clone()


def _scales(matrix: Tensor, axis: int) -> Tensor:
    """The quantization scales along `axis`. They are powers of two, so that scaling itself rounds nothing."""
    needed = matrix.abs().amax(dim=axis, keepdim=True).float() / torch.finfo(_E4M3).max
    return needed.clamp(min=_MIN_SCALE).log2().ceil().exp2()


def _quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    scales = _scales(matrix, axis=1)
    return (matrix / scales).to(_E4M3), scales


def _column_scales(matrix: Tensor) -> Tensor:
    return _scales(matrix, axis=0).flatten()


def _quantize_transposed(matrix: Tensor, scales: Tensor) -> Tensor:
    """Quantizes the transpose, padded with zeros. Explicit strides tell the compiler that its stores are aligned."""
    rows = (matrix.shape[0] + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
    transposed = torch.empty_strided((matrix.shape[1], rows), (rows, 1), dtype=_E4M3, device=matrix.device)
    return transposed.copy_((F.pad(matrix, (0, 0, 0, rows - matrix.shape[0])) / scales).to(_E4M3).T)


def _emulated_matmul(left: Quantized, right: Quantized, fast_sum: bool) -> Tensor:
    with autocast(left.values.device, None):
        return (left.values.float() @ right.values.float().T).mul_(left.scales).mul_(right.scales.T).bfloat16()


def _scaled_matmul(left: Quantized, right: Quantized, fast_sum: bool) -> Tensor:
    if (rows := len(left.values)) < _MIN_ROWS:
        below = 0, 0, 0, _MIN_ROWS - rows
        padded = Quantized(F.pad(left.values.view(torch.uint8), below).view(_E4M3), F.pad(left.scales, below))
        return _scaled_matmul(padded, right, fast_sum)[:rows].clone()
    scales = left.scales, right.scales.view(1, -1)
    return torch._scaled_mm(left.values, right.values.T, *scales, out_dtype=torch.bfloat16, use_fast_accum=fast_sum)


reference = Fp8Linear(_quantize_rows, _column_scales, _quantize_transposed, _emulated_matmul)
fast = Fp8Linear(
    fused(_quantize_rows), fused(_column_scales, reduces_rows=True), fused(_quantize_transposed), _scaled_matmul
)
