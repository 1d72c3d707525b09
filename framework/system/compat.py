"""Shims for the differences between the supported versions of torch, 2.11 to 2.14."""

from typing import Any

import torch.distributed as dist

# Torch 2.13 has renamed these two, and warns of the old names.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def fsdp_param_groups(unit: Any) -> list[Any]:
    """Returns an FSDP2 unit's private parameter groups. Torch 2.11 has one group a unit, and later versions a list."""
    state = unit._get_fsdp_state()
    return state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
