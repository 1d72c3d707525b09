"""The grouped matmuls of a layer's experts, and the permutation that sorts tokens by expert.

Weights are experts x outputs x inputs. Rows are sorted by expert, and `ends` has each expert's last row plus one.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.model.ops import linear


class GroupedLinearKernel:
    """The matmuls of one linear layer of all the experts. It runs one per expert, so the host waits for `ends`."""

    def matmul(self, rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        """Multiplies each expert's rows by that expert's matrix."""
        return torch.cat([block @ matrix for block, matrix in zip(_split(rows, ends), matrices, strict=True)])

    def add_weight_gradient(self, gradient: Tensor, inputs: Tensor, ends: Tensor, total: Tensor) -> None:
        """Adds each expert's weight gradient to `total`, which is in fp32."""
        for operands in zip(_split(gradient, ends), _split(inputs, ends), total, strict=True):
            linear.reference.weight_gradient(*operands, accumulate=True)


class _GroupedMatmul(GroupedLinearKernel):
    """Runs one `grouped_mm` for all experts. The widths must be multiples of 16 bytes."""

    def matmul(self, rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        if not len(rows):  # Under expert or context parallelism, a rank may have none.
            return rows.new_empty(0, matrices.shape[2])
        return F.grouped_mm(rows.contiguous(), matrices, offs=ends)

    def add_weight_gradient(self, gradient: Tensor, inputs: Tensor, ends: Tensor, total: Tensor) -> None:
        if not len(inputs):
            return
        products = F.grouped_mm(gradient.contiguous().T, inputs.contiguous(), offs=ends)
        idle = ends.diff(prepend=ends.new_zeros(1)) == 0  # Some GPUs leave an idle expert's result uninitialized.
        total += products.masked_fill_(idle[:, None, None], 0)


def _split(rows: Tensor, ends: Tensor) -> tuple[Tensor, ...]:
    return rows.tensor_split(ends[:-1].tolist())


reference = GroupedLinearKernel()
fast = _GroupedMatmul()


@dataclass(frozen=True)
class Permutation:
    """The permutation that gives a token one row per chosen expert, sorted by expert. No size depends on routing."""

    order: Tensor
    """Each row's index in the flattened choices of all the tokens."""
    rows: Tensor
    """The inverse of `order`, as tokens x choices."""
    ends: Tensor

    @classmethod
    def of(cls, choices: Tensor, experts: int) -> "Permutation":
        """Builds the permutation from `choices`, which has the indices of each token's experts."""
        ascending, order = choices.flatten().sort(stable=True)
        ends = torch.searchsorted(ascending, torch.arange(experts, device=choices.device), right=True, out_int32=True)
        rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        return cls(order, rows.view_as(choices), ends)

    def permute(self, tokens: Tensor) -> Tensor:
        return _LinearMap.apply(tokens, self._spread, self._collect)

    def unpermute(self, rows: Tensor) -> Tensor:
        """Sums each token's rows, back in the order of the tokens."""
        return _LinearMap.apply(rows, self._collect, self._spread)

    def _spread(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(0, self.order // self.rows.shape[1])

    def _collect(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape).sum(dim=1, dtype=rows.dtype)


class _LinearMap(torch.autograd.Function):
    """A linear map whose transpose is given. Autograd's own would scatter, which on CUDA sums in no fixed order."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, function: Any, transpose: Any) -> Tensor:
        ctx.transpose = transpose
        return function(inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(gradient), None, None
