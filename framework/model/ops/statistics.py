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
    """Computes norms and counts of zeros, from two functions that return one entry per block of the tensors."""

    partial_norms: Callable[[Sequence[Tensor], float], Tensor]
    nonzero_counts: Callable[[Sequence[Tensor]], Tensor]

    @torch.no_grad()
    def __call__(
        self, weights: Sequence[Tensor], gradients: Sequence[Tensor], norm_type: float, device: torch.device
    ) -> Tensor:
        """The gradient norm, the weight norm and the count of zero gradients, in float64 on `device`."""
        zeros = torch.full((), sum(gradient.numel() for gradient in gradients), dtype=torch.float64, device=device)
        if gradients:
            zeros -= self.nonzero_counts(gradients).sum(dtype=torch.float64)
        return torch.stack([self.norm(gradients, norm_type, device), self.norm(weights, 2.0, device), zeros])

    def norm(self, tensors: Sequence[Tensor], norm_type: float, device: torch.device) -> Tensor:
        """The norm of all the tensors, taken as one vector."""
        if not (tensors := [tensor for tensor in tensors if tensor.numel()]):
            return torch.zeros((), dtype=torch.float64, device=device)
        return torch.linalg.vector_norm(self.partial_norms(tensors, norm_type).double(), norm_type)


def _underflows(norm_type: float) -> bool:
    """Whether this norm's powers of small gradients underflow in fp32."""
    return 2 < norm_type < math.inf


def _norms_by_row(tensors: Sequence[Tensor], norm_type: float) -> Tensor:
    """The norm of each row. The total is then exact to nine digits, and no slower.

    For a whole tensor the CPU kernel keeps one running fp32 sum, which loses 0.15% of the norm of SmolLM2's embedding.
    """
    dtype = torch.float64 if _underflows(norm_type) else None
    return torch.cat([torch.linalg.vector_norm(t, norm_type, dim=-1, dtype=dtype).flatten() for t in tensors])


def _counts_by_tensor(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([torch.count_nonzero(tensor) for tensor in tensors])


def _multi_tensor_norms(tensors: Sequence[Tensor], norm_type: float) -> Tensor:
    dtype = torch.float64 if _underflows(norm_type) or tensors[0].is_cpu else None
    return torch.stack(torch._foreach_norm(_in_blocks(tensors), norm_type, dtype=dtype))


def _multi_tensor_counts(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(_in_blocks(tensors), 0))


def _in_blocks(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [block for t in tensors for block in (t.view(-1).split(_EXACT_COUNT) if t.numel() > _EXACT_COUNT else [t])]


reference = Statistics(_norms_by_row, _counts_by_tensor)
fast = Statistics(_multi_tensor_norms, _multi_tensor_counts)
