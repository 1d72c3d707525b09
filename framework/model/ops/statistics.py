"""The gradient norm, the weight norm and the count of zero gradients of one rank's tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_EXACT_COUNT = 1 << 24
"""The largest count up to which fp32 is exact."""


@dataclass(frozen=True)
class Statistics:
    """Computes norms and counts of zeros, from two functions that return one entry for each of some `blocks`."""

    block_norms: Callable[[Sequence[Tensor], float], Tensor]
    nonzero_counts: Callable[[Sequence[Tensor]], Tensor]

    @torch.no_grad()
    def __call__(
        self, weights: Sequence[Tensor], gradients: Sequence[Tensor], norm_type: float, device: torch.device
    ) -> Tensor:
        """The gradient norm, the weight norm and the count of zero gradients, in float64 on `device`."""
        zeros = torch.full((), sum(gradient.numel() for gradient in gradients), dtype=torch.float64, device=device)
        if parts := blocks(gradients):
            zeros -= self.nonzero_counts(parts).sum(dtype=torch.float64)
        return torch.stack([self.norm(gradients, norm_type, device), self.norm(weights, 2.0, device), zeros])

    def norm(self, tensors: Sequence[Tensor], norm_type: float, device: torch.device) -> Tensor:
        """The norm of all the tensors, taken as one vector."""
        if not (parts := blocks(tensors)):
            return torch.zeros((), dtype=torch.float64, device=device)
        return torch.linalg.vector_norm(self.block_norms(parts, norm_type).double(), norm_type)


def blocks(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Leaves out the empty tensors, and splits the large ones by rows."""
    found: list[Tensor] = []
    for tensor in tensors:
        if tensor.numel() > _EXACT_COUNT:
            found += tensor.split(max(1, _EXACT_COUNT * len(tensor) // tensor.numel()))
        elif tensor.numel():
            found.append(tensor)
    return found


def _underflows(norm_type: float) -> bool:
    """Whether this norm's powers of small gradients underflow in fp32."""
    return 2 < norm_type < math.inf


def _norms_by_row(tensors: Sequence[Tensor], norm_type: float) -> Tensor:
    """Takes the norm of each row first. The total is then exact to nine digits, and no slower.

    For a whole tensor the CPU kernel keeps one running fp32 sum, which loses 0.15% of the norm of SmolLM2's embedding.
    """
    dtype = torch.float64 if _underflows(norm_type) else None
    rows = (torch.linalg.vector_norm(tensor, norm_type, dim=-1, dtype=dtype) for tensor in tensors)
    return torch.stack([torch.linalg.vector_norm(each, norm_type, dtype=torch.float64) for each in rows])


def _counts_by_tensor(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([torch.count_nonzero(tensor) for tensor in tensors])


def _multi_tensor_norms(tensors: Sequence[Tensor], norm_type: float) -> Tensor:
    dtype = torch.float64 if _underflows(norm_type) or tensors[0].is_cpu else None
    return torch.stack(torch._foreach_norm(list(tensors), norm_type, dtype=dtype))


def _multi_tensor_counts(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(list(tensors), 0))


reference = Statistics(_norms_by_row, _counts_by_tensor)
fast = Statistics(_multi_tensor_norms, _multi_tensor_counts)
