"""Selective activation recomputation: a matmul saves the tensors that its input was computed from, not that input.

The output of a norm, SwiGLU or attention takes one pass over memory to recompute, from tensors that the backward
pass needs anyway. Not keeping it saves a third of a layer's activations.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_ATTRIBUTE = "horseshoe_recomputation"


class Recomputation(NamedTuple):
    """How to recompute a tensor. Pass `saved_inputs` to `save_for_backward`, or checkpointing cannot free them."""

    recompute: Callable[..., Tensor]
    saved_inputs: Sequence[Tensor]


def recomputable(recompute: Callable[..., Tensor], *saved_inputs: Tensor) -> Tensor:
    """Calls `recompute`, and records the call on the output tensor, since Megatron passes on nothing else."""
    output = recompute(*saved_inputs)
    if torch.is_grad_enabled():
        detached = [tensor.detach() for tensor in saved_inputs]
        setattr(_base_of(output), _ATTRIBUTE, (Recomputation(recompute, detached), output._version))
    return output


def recomputation_for_rows(source: Tensor, converted: Tensor) -> Recomputation:
    """How to recompute `converted`, a cast of `source`, with one row per token. Without a record, it is saved."""
    base = _base_of(source)
    recomputation, version = getattr(base, _ATTRIBUTE, (None, None))
    covers_base = source.is_contiguous() and base.is_contiguous() and source.numel() == base.numel()
    if recomputation is None or version != base._version or not covers_base:
        recomputation = Recomputation(Tensor.detach, [converted.detach()])
    # The closure must refer to no tensor, or that tensor could not be freed.
    recompute = recomputation.recompute
    dtype = converted.dtype
    width = converted.shape[-1]
    return Recomputation(lambda *saved: recompute(*saved).to(dtype).reshape(-1, width), recomputation.saved_inputs)


def _base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base
