"""The norms of one rank's tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def statistics(weights: Sequence[Tensor], gradients: Sequence[Any], norm_type: float, device: torch.device) -> Tensor:
    """The gradient norm, the weight norm and the count of zero gradients, in float64 on `device`."""
    zeros = torch.full((), sum(gradient.numel() for gradient in gradients), dtype=torch.int64, device=device)
    if gradients:
        zeros -= torch.stack([torch.count_nonzero(gradient) for gradient in gradients]).sum()
    return torch.stack([norm(gradients, norm_type, device), norm(weights, 2.0, device), zeros.double()])


def norm(tensors: Sequence[Tensor], norm_type: float, device: torch.device) -> Tensor:
    """Of all the tensors as one vector."""
    if not tensors:
        return torch.zeros((), dtype=torch.float64, device=device)
    # High powers of small gradients underflow in float32.
    dtype = None if norm_type <= 2 or math.isinf(norm_type) else torch.float64
    if device.type == "cuda":
        parts = torch.stack(torch._foreach_norm(list(tensors), norm_type, dtype=dtype))
    else:
        # The CPU kernel keeps one running float32 sum, which loses 0.15% of the norm of SmolLM2's
        # embedding. Row by row, it is exact to nine digits and no slower.
        parts = torch.cat([torch.linalg.vector_norm(t, norm_type, dim=-1, dtype=dtype).flatten() for t in tensors])
    return torch.linalg.vector_norm(parts.double(), norm_type)
