"""Products whose weight gradients are added in place, at once or later.

Autograd would allocate a fresh gradient for each weight and microbatch, and cannot be told to leave weight
gradients for later without computing some products twice. So these functions return input gradients only,
and hand the work for the weight to a `GradientQueue`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Work = Callable[[], None]


class GradientQueue:
    """Does work at once or, inside `deferring`, sets it aside."""

    def __init__(self) -> None:
        self._deferred: list[Work] | None = None

    def submit(self, work: Work) -> None:
        if self._deferred is None:
            work()
        else:
            self._deferred.append(work)

    @contextmanager
    def deferring(self, into: list[Work]) -> Iterator[None]:
        self._deferred = into
        try:
            yield
        finally:
            self._deferred = None


@torch.no_grad()
def finish(deferred: list[Work]) -> None:
    """Does the work in order, and lets go of each piece's tensors as soon as it is done."""
    deferred.reverse()
    while deferred:
        deferred.pop()()


def gradient_of(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


def add_weight_gradient(weight: Tensor, output_gradient: Tensor, inputs: Tensor) -> None:
    """For `inputs @ weight.T`, with one row a token."""
    if weight.grad is None:
        weight.grad = output_gradient.T @ inputs
    else:
        weight.grad.addmm_(output_gradient.T, inputs)


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, queue: GradientQueue) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.weight, ctx.queue = weight, queue
        return F.linear(inputs, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weight, rows, inputs = (ctx.weight, gradient.flatten(0, -2), ctx.saved_tensors[0].detach().flatten(0, -2))
        ctx.queue.submit(lambda: add_weight_gradient(weight, rows, inputs))
        return gradient @ weight, None, None


class Lookup(torch.autograd.Function):
    """An embedding whose backward pass touches only the rows that were looked up."""

    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, weight: Tensor, padding_idx: int | None, submit: Callable[[Work], None]
    ) -> Tensor:
        ctx.tokens, ctx.weight, ctx.padding_idx, ctx.submit = tokens, weight, padding_idx, submit
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None, None]:
        weight, tokens, rows = ctx.weight, ctx.tokens.flatten(), gradient.flatten(0, -2)
        if ctx.padding_idx is not None:
            rows = rows.masked_fill(tokens[:, None] == ctx.padding_idx % len(weight), 0.0)

        def add_rows() -> None:
            if rows.is_cuda:  # where index_add_ sums repeated tokens in no fixed order
                gradient_of(weight).index_put_((tokens,), rows, accumulate=True)
            else:
                gradient_of(weight).index_add_(0, tokens, rows)

        ctx.submit(add_rows)
        return None, None, None, None
