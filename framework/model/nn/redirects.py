"""Patches the few places where megatron-core assumes CUDA. Names are rebound in its modules; torch is left alone."""

import inspect
from typing import Any

import torch
from megatron.core.tensor_parallel import mappings
from megatron.core.transformer import attention
from megatron.core.transformer.moe import moe_utils

from framework.system import compat


class _ModuleProxy:
    """Stands in for a Python module, with the given attributes overridden."""

    def __init__(self, module: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def redirect(device: torch.device) -> None:
    # Sequence parallelism allocates the outputs of its collectives on the current GPU.
    mappings.torch = _ModuleProxy(torch, cuda=_ModuleProxy(torch.cuda, current_device=lambda: device))
    # Megatron calls these collectives by names that torch has deprecated.
    mappings.dist_all_gather_func = compat.all_gather_single
    mappings.dist_reduce_scatter_func = compat.reduce_scatter_single
    # Unless it is set, the first backward pass of an auxiliary loss copies it to the GPU, and waits for that.
    moe_utils.MoEAuxLossAutoScaler.main_loss_backward_scale = 1.0
    # The gate of `attention_output_gate` is compiled, which takes 20 s for each length of microbatch.
    attention.Attention._apply_output_gate = inspect.unwrap(attention.Attention._apply_output_gate)
