"""Converts between Hugging Face's separate matrices, such as q, k and v, and the one that Megatron fuses them into."""

from collections.abc import Sequence

import torch
from torch import Tensor

from framework.model.spec.parameter import ParameterSpec


def fuse(matrices: Sequence[Tensor], groups: int) -> Tensor:
    """Concatenates the matrices' rows, interleaved in this many groups."""
    if len(matrices) == 1:
        return matrices[0]
    return torch.cat([matrix.unflatten(0, (groups, -1)) for matrix in matrices], dim=1).flatten(0, 1)


def split(value: Tensor, spec: ParameterSpec) -> list[Tensor]:
    """Splits a fused weight into its projections: the inverse of `fuse`."""
    sizes = [rows // spec.groups for rows in spec.projections.values()] or [len(value)]
    return [matrix.flatten(0, 1) for matrix in value.unflatten(0, (spec.groups, -1)).split(sizes, dim=1)]
