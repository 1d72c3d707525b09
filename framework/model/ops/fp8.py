"""The three matrix products of a linear layer in fp8, for inputs and results in bf16.

Each operand is rounded to E4M3, with one scale for each vector that the product sums over: a token, or a row or a
column of the weight. The scales come from the tensor at hand, so there is no history to save.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.model.ops.fusion import fused
from framework.model.ops.linear import LinearKernel
from framework.system.devices import autocast

_E4M3 = torch.float8_e4m3fn
_ALIGNMENT = 16
"""The GPU's product needs every size but its number of rows to be a multiple of this."""
_FEWEST_ROWS = 272
"""On Hopper, cuBLAS has been reported to refuse wide products of 256 rows or fewer."""
_SMALLEST_SCALE = 2.0**-60
"""For a row of zeros. The product of two scales is still a normal number."""


class Quantized(NamedTuple):
    values: Tensor
    scales: Tensor
    """Rows x 1, in fp32."""


class QuantizedWeight(NamedTuple):
    rows: Quantized
    columns: Quantized
    shape: torch.Size
    """Without the padding."""


@dataclass(frozen=True)
class Fp8Linear(LinearKernel):
    quantize_rows: Callable[[Tensor], tuple[Tensor, Tensor]]
    column_scales: Callable[[Tensor], Tensor]
    quantize_transposed: Callable[[Tensor, Tensor], Tensor]
    """Apart from its scales, which a fused kernel would work out again for each number."""
    multiply: Callable[[Quantized, Quantized, bool], Tensor]
    """The first times the transpose of the second, in bf16. The flag allows a coarser, faster sum."""

    def prepare(self, weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
        padded = _aligned(_aligned(weight.detach(), axis=0), axis=1)
        return QuantizedWeight(self._rows(padded), self._columns(padded), weight.shape)

    def forward(self, inputs: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        outputs = _narrowed(self.multiply(self._rows(inputs), weight.rows, True), weight.shape[0])
        return outputs if bias is None else outputs.add_(bias)

    def input_gradient(self, gradient: Tensor, weight: QuantizedWeight) -> Tensor:
        return _narrowed(self.multiply(self._rows(gradient), weight.columns, False), weight.shape[1])

    def weight_gradient(self, gradient: Tensor, inputs: Tensor, total: Tensor, accumulate: bool) -> None:
        product = self.multiply(self._columns(gradient), self._columns(inputs), False)
        (total.add_ if accumulate else total.copy_)(product[: total.shape[0], : total.shape[1]])

    def _rows(self, matrix: Tensor) -> Quantized:
        return Quantized(*self.quantize_rows(_aligned(matrix, axis=1)))

    def _columns(self, matrix: Tensor) -> Quantized:
        scales = self.column_scales(matrix := _aligned(matrix, axis=1))
        return Quantized(self.quantize_transposed(matrix, scales), scales[:, None])


def _aligned(matrix: Tensor, axis: int) -> Tensor:
    missing = -matrix.shape[axis] % _ALIGNMENT
    return F.pad(matrix, (0, missing) if axis else (0, 0, 0, missing)) if missing else matrix


def _narrowed(matrix: Tensor, width: int) -> Tensor:
    return matrix if matrix.shape[1] == width else matrix[:, :width].clone()


def _scales(matrix: Tensor, axis: int) -> Tensor:
    """Powers of two, so that scaling itself rounds nothing."""
    needed = matrix.abs().amax(dim=axis, keepdim=True).float() / torch.finfo(_E4M3).max
    return needed.clamp(min=_SMALLEST_SCALE).log2().ceil().exp2()


def _quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    scales = _scales(matrix, axis=1)
    return (matrix / scales).to(_E4M3), scales


def _column_scales(matrix: Tensor) -> Tensor:
    return _scales(matrix, axis=0).flatten()


def _quantize_transposed(matrix: Tensor, scales: Tensor) -> Tensor:
    """With zeros up to the alignment. Only from explicit strides can the compiler tell that its stores are aligned."""
    rows = (len(matrix) + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
    transposed = torch.empty_strided((matrix.shape[1], rows), (rows, 1), dtype=_E4M3, device=matrix.device)
    return transposed.copy_((F.pad(matrix, (0, 0, 0, rows - len(matrix))) / scales).to(_E4M3).T)


def _emulated_product(left: Quantized, right: Quantized, fast_sum: bool) -> Tensor:
    with autocast(left.values.device, None):
        return (left.values.float() @ right.values.float().T).mul_(left.scales).mul_(right.scales.T).bfloat16()


def _scaled_product(left: Quantized, right: Quantized, fast_sum: bool) -> Tensor:
    if (rows := len(left.values)) < _FEWEST_ROWS:
        below = 0, 0, 0, _FEWEST_ROWS - rows
        padded = Quantized(F.pad(left.values.view(torch.uint8), below).view(_E4M3), F.pad(left.scales, below))
        return _scaled_product(padded, right, fast_sum)[:rows].clone()
    scales = left.scales, right.scales.view(1, -1)
    return torch._scaled_mm(left.values, right.values.T, *scales, out_dtype=torch.bfloat16, use_fast_accum=fast_sum)


reference = Fp8Linear(_quantize_rows, _column_scales, _quantize_transposed, _emulated_product)
fast = Fp8Linear(fused(_quantize_rows), fused(_column_scales), fused(_quantize_transposed), _scaled_product)
