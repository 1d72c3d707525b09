"""The LoRA adapters of one linear layer as two matrices, so that any number of them takes the matmuls of one."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from framework.model.ops.fused_weights import fuse
from framework.model.ops.linear import DenseLinear, add_weight_gradient, gradient_of
from framework.system.devices import to_device


class Projection(NamedTuple):
    """One of the matrices that a linear layer fuses, such as q, k and v."""

    rows: int
    rank: int
    """The rank of its adapter, or 0 if it has none."""


class StackedAdapters:
    """Copies in the compute dtype: `down` has the A's one below the other, and `up` has the B's on its diagonal."""

    def __init__(
        self,
        a: Sequence[Tensor],
        b: Sequence[Tensor],
        scales: Sequence[float],
        projections: tuple[Projection, ...],
        groups: int,
        dtype: torch.dtype,
    ) -> None:
        """The layer's rows interleave the `projections` in so many `groups`."""
        self._a = a
        self._b = b
        ranks = [len(matrix) for matrix in a]
        self.down = a[0].new_empty(sum(ranks), a[0].shape[1], dtype=dtype)
        self._flat_b = self.down.new_empty(sum(matrix.numel() for matrix in b))
        self._copies = self._split(self.down, self._flat_b)
        self._places = _places(projections, groups, a[0].device) if len(projections) > 1 else None
        shape = sum(projection.rows for projection in projections), sum(ranks)
        self.up = self._flat_b.view(shape) if self._places is None else self.down.new_zeros(shape)
        self._scale: float | Tensor = scales[0]
        if len(set(scales)) > 1:
            self._scale = to_device(torch.tensor(scales).repeat_interleave(torch.tensor(ranks)), a[0].device)

    @torch.no_grad()
    def refreshed(self) -> "StackedAdapters":
        torch._foreach_copy_(self._copies, [*self._a, *self._b])
        if self._places is not None:
            self.up.view(-1).index_copy_(0, self._places, self._flat_b)
        return self

    def scaled_product(self, rows: Tensor, matrix: Tensor) -> Tensor:
        """A product with a column for each rank, times its adapter's `alpha / rank`."""
        if isinstance(self._scale, Tensor):
            return (rows @ matrix).mul_(self._scale)
        return torch.addmm(self.down[0, 0], rows, matrix, beta=0, alpha=self._scale)

    def add_gradients(
        self, kernel: DenseLinear, for_down: tuple[Tensor, Tensor], for_up: tuple[Tensor, Tensor]
    ) -> None:
        """Adds to the gradients of the A's and the B's. Each pair is an output gradient and an input."""
        if self._places is None:
            add_weight_gradient(kernel, self._a[0], *for_down)
            add_weight_gradient(kernel, self._b[0], *for_up)
            return
        down, up = (torch.empty_like(matrix, dtype=torch.float32) for matrix in (self.down, self.up))
        kernel.weight_gradient(*for_down, down, accumulate=False)
        kernel.weight_gradient(*for_up, up, accumulate=False)
        totals = [gradient_of(matrix) for matrix in (*self._a, *self._b)]
        torch._foreach_add_(totals, self._split(down, up.view(-1).index_select(0, self._places)))

    def _split(self, down: Tensor, flat_b: Tensor) -> list[Tensor]:
        """Views in the shapes of all the A's, and then of all the B's."""
        blocks = flat_b.split_with_sizes([matrix.numel() for matrix in self._b])
        shaped = [block.view_as(matrix) for block, matrix in zip(blocks, self._b, strict=True)]
        return [*down.split_with_sizes([matrix.shape[0] for matrix in self._a]), *shaped]


@functools.cache
def _places(projections: tuple[Projection, ...], groups: int, device: torch.device) -> Tensor:
    """For each element of the B's in turn, its index in the flattened `up`."""
    row_counts = [projection.rows for projection in projections]
    row_in_up = fuse(torch.arange(sum(row_counts)).split(row_counts), groups).argsort()
    columns = torch.arange(sum(projection.rank for projection in projections))
    blocks = zip(row_in_up.split(row_counts), columns.split([each.rank for each in projections]), strict=True)
    return to_device(torch.cat([(own[:, None] * len(columns) + ranks).flatten() for own, ranks in blocks]), device)


@dataclass(frozen=True)
class LoraCall:
    """The adapters' part in one microbatch's passes through their layer. All tensors have one row per token."""

    stacked: StackedAdapters
    kernel: DenseLinear
    dropout: Callable[[Tensor], Tensor]
    """It draws the same mask at each call, so none is saved."""

    def forward(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        """Adds to the layer's `outputs`, and returns the low-rank activations that `backward` needs."""
        low = self.stacked.scaled_product(self.dropout(inputs), self.stacked.down.T)
        outputs.addmm_(low, self.stacked.up.T)
        return low

    def backward(self, gradient: Tensor, inputs: Tensor, low: Tensor, input_gradient: Tensor) -> None:
        """Adds to the layer's `input_gradient`, and to the gradients of the A's and the B's."""
        for_low = self.stacked.scaled_product(gradient, self.stacked.up)
        dropped = self.dropout(inputs)
        self.stacked.add_gradients(self.kernel, (for_low, dropped), (gradient, low))
        if dropped is inputs:
            input_gradient.addmm_(for_low, self.stacked.down)
        else:
            input_gradient += self.dropout(for_low @ self.stacked.down)
