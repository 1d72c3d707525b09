"""Lets a matrix product keep what its input was made of, in place of that input.

What a norm, SwiGLU or attention hands to a product takes one pass over memory to make again, from tensors that the
backward pass needs anyway. Not keeping it saves a third of a layer's activations.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

_ATTRIBUTE = "horseshoe_recipe"


@dataclass(frozen=True)
class Recomputation:
    """Hand the `ingredients` to `save_for_backward` and keep only `make`, or else recompute frees nothing."""

    make: Callable[..., Tensor]
    saved_inputs: Sequence[Tensor]


def recomputable(make: Callable[..., Tensor], *saved_inputs: Tensor) -> Tensor:
    """`make(*ingredients)`, which remembers that. The note lies on the tensor, as Megatron passes on nothing else."""
    made = make(*saved_inputs)
    if torch.is_grad_enabled():
        # Under ZeRO 3, a parameter's memory is gone until its own module's backward pass.
        lasting = [part.detach().clone() if isinstance(part, nn.Parameter) else part.detach() for part in saved_inputs]
        setattr(_whole(made), _ATTRIBUTE, (Recomputation(make, lasting), made._version))
    return made


def recomputation_for_rows(source: Tensor, converted: Tensor) -> Recomputation:
    """For `converted`, which is `source` in another dtype, with one row a token. Failing all else, it is kept."""
    whole, dtype, width = _whole(source), converted.dtype, converted.shape[-1]
    recomputation, version = getattr(whole, _ATTRIBUTE, (None, None))
    is_all_of_it = source.is_contiguous() and whole.is_contiguous() and source.numel() == whole.numel()
    if recomputation is None or version != whole._version or not is_all_of_it:
        recomputation = Recomputation(Tensor.detach, [converted.detach()])
    make = recomputation.make
    return Recomputation(
        lambda *saved_inputs: make(*saved_inputs).to(dtype).reshape(-1, width), recomputation.saved_inputs
    )


def _whole(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base
