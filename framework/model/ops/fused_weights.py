"""Converts between Hugging Face's separate matrices, such as q, k and v, and the one that Megatron fuses them into."""

from collections.abc import Sequence

import torch
from torch import Tensor

from framework.model.spec.parameter_index import ParameterSpec


def fuse(parts: Sequence[Tensor], groups: int) -> Tensor:
    """Joins the parts of a weight that has so many groups."""
    if len(parts) == 1:
        return parts[0]
    return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)


def split(value: Tensor, weight: ParameterSpec) -> list[Tensor]:
    """The inverse of `fuse`."""
    sizes = [rows // weight.groups for rows in weight.parts.values()] or [len(value)]
    return [part.flatten(0, 1) for part in value.unflatten(0, (weight.groups, -1)).split(sizes, dim=1)]
