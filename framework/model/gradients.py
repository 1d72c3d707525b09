"""Products whose weight gradients are added in place, at once or later.

Autograd would allocate a fresh gradient for each weight and microbatch, and cannot be told to leave weight
gradients for later without computing some products twice. So these functions return input gradients only,
and hand the work for the weight to a `GradientQueue`.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from framework.model.recipes import Recipe

Work = Callable[[], None]
Deferred = list[tuple[nn.Module, Work]]
"""Pieces of work, each with the module whose weight it is for."""


class GradientQueue:
    """Does work at once or, inside `deferring`, sets it aside."""

    def __init__(self) -> None:
        self._deferred: Deferred | None = None
        self.after_deferred: Callable[[nn.Module], None] = lambda module: None
        """Hears of each gradient that was added outside a backward pass."""

    def submit(self, module: nn.Module, work: Work) -> None:
        if self._deferred is None:
            work()
        else:
            self._deferred.append((module, work))

    @contextmanager
    def deferring(self, into: Deferred) -> Iterator[None]:
        self._deferred = into
        try:
            yield
        finally:
            self._deferred = None

    @torch.no_grad()
    def finish(self, deferred: Deferred) -> None:
        """Does the work in order, and lets go of each piece's tensors as soon as it is done."""
        deferred.reverse()
        while deferred:
            module, work = deferred.pop()
            work()
            self.after_deferred(module)


def product_dtype(weight: Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def gradient_of(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


def add_weight_gradient(weight: Tensor, output_gradient: Tensor, inputs: Tensor) -> None:
    """For `inputs @ weight.T`, with one row a token. The sum is kept in the weight's dtype."""
    if weight.grad is None:
        weight.grad = (output_gradient.T @ inputs).to(weight.dtype)
    elif inputs.dtype == weight.dtype:
        weight.grad.addmm_(output_gradient.T, inputs)
    else:
        weight.grad += output_gradient.T @ inputs


class Linear(torch.autograd.Function):
    """Computes in the dtype of `inputs`, which have one row a token. It keeps only their `recipe`, if that.

    The ranks of a `sequence_group` all have the same inputs. Each has a recipe for its share of the tokens, and they
    are gathered again for the weight gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        recipe: Recipe,
        weight: Tensor,
        bias: Tensor | None,
        submit: Callable[[Work], None],
        sequence_group: dist.ProcessGroup | None,
    ) -> Tensor:
        ctx.make, ctx.weight, ctx.bias, ctx.submit, ctx.group = recipe.make, weight, bias, submit, sequence_group
        if weight.requires_grad:
            ctx.save_for_backward(*recipe.ingredients)
        return F.linear(inputs, weight.to(inputs.dtype), None if bias is None else bias.to(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None, None]:
        weight, bias, group = ctx.weight, ctx.bias, ctx.group

        def add(kept: Tensor) -> None:
            inputs = kept
            if group:
                dist.all_gather_single(inputs := kept.new_empty(len(gradient), kept.shape[1]), kept.contiguous(), group)
            add_weight_gradient(weight, gradient, inputs)
            if bias is not None:
                gradient_of(bias).add_(gradient.sum(dim=0, dtype=bias.dtype))

        if ingredients := ctx.saved_tensors:
            ctx.submit(functools.partial(add, ctx.make(*ingredients)))
        return gradient @ weight.to(gradient.dtype), None, None, None, None, None


class Lookup(torch.autograd.Function):
    """An embedding whose backward pass touches only the rows that were looked up and are `trained`."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, trained: Tensor, weight: Tensor, submit: Callable[[Work], None]) -> Tensor:
        ctx.tokens, ctx.trained, ctx.weight, ctx.submit = tokens, trained, weight, submit
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None, None]:
        weight, tokens, rows = ctx.weight, ctx.tokens, gradient.masked_fill(~ctx.trained[:, None], 0.0)

        def add_rows() -> None:
            if rows.is_cuda:  # where index_add_ sums repeated tokens in no fixed order
                gradient_of(weight).index_put_((tokens,), rows, accumulate=True)
            else:
                gradient_of(weight).index_add_(0, tokens, rows)

        ctx.submit(add_rows)
        return None, None, None, None
