"""Products whose weight gradients are added in place, at once or later.

Autograd would allocate a fresh gradient for each weight and microbatch, and cannot be told to leave weight
gradients for later without computing some products twice. So these functions return input gradients only,
and hand the work for the weight to a `GradientQueue`.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from framework.model.ops.experts import GroupedLinearKernel
from framework.model.ops.linear import LinearKernel
from framework.model.ops.recomputation import Recomputation
from framework.system.compat import all_gather_single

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


def gradient_of(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
    return weight.grad


def add_weight_gradient(kernel: LinearKernel, weight: Tensor, output_gradient: Tensor, inputs: Tensor) -> None:
    """For `inputs @ weight.T`, with one row a token."""
    accumulate = weight.grad is not None
    if weight.grad is None:
        weight.grad = torch.empty_like(weight, dtype=weight.grad_dtype)
    kernel.weight_gradient(output_gradient, inputs, weight.grad, accumulate)


@dataclass(frozen=True)
class LinearCall:
    """What `Linear` needs beside its tensors."""

    kernel: LinearKernel
    prepared: Callable[[], Any]
    """Gives the weight as the kernel takes it. Under ZeRO 3, the backward pass must prepare it anew."""
    submit: Callable[[Work], None]
    sequence_group: dist.ProcessGroup | None
    """Its ranks all have the same inputs. Each has a recipe for its share of the tokens, and they are gathered
    again for the weight gradient."""


class Linear(torch.autograd.Function):
    """Computes in the dtype of `inputs`, which have one row a token. It keeps only their `recipe`, if that."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, recomputation: Recomputation, weight: Tensor, bias: Tensor | None, call: LinearCall
    ) -> Tensor:
        ctx.make, ctx.weight, ctx.bias, ctx.call = recomputation.make, weight, bias, call
        if weight.requires_grad:
            ctx.save_for_backward(*recomputation.saved_inputs)
        return call.kernel.forward(inputs, call.prepared(), None if bias is None else bias.to(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        weight, bias, call = ctx.weight, ctx.bias, ctx.call

        def add(kept: Tensor) -> None:
            inputs = kept
            if call.sequence_group:
                inputs = kept.new_empty(len(gradient), kept.shape[1])
                all_gather_single(inputs, kept.contiguous(), call.sequence_group)
            add_weight_gradient(call.kernel, weight, gradient, inputs)
            if bias is not None:
                gradient_of(bias).add_(gradient.sum(dim=0, dtype=bias.grad_dtype))

        if saved_inputs := ctx.saved_tensors:
            call.submit(functools.partial(add, ctx.make(*saved_inputs)))
        return call.kernel.input_gradient(gradient, call.prepared()), None, None, None, None


@dataclass(frozen=True)
class GroupedLinearCall:
    """What `GroupedLinear` needs beside its inputs."""

    kernel: GroupedLinearKernel
    ends: Tensor
    prepared: Callable[[], Tensor]
    """Gives all the experts' weights, in the dtype of the inputs."""
    total: Callable[[], Tensor] | None
    """Gives the sum of their gradients so far, unless they are frozen."""
    submit: Callable[[Work], None]


class GroupedLinear(torch.autograd.Function):
    """`Linear` for all the experts of a layer at once."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, call: GroupedLinearCall) -> Tensor:
        ctx.call = call
        if call.total:
            ctx.save_for_backward(inputs)
        return call.kernel.matmul(inputs, call.prepared().mT, call.ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        call = ctx.call
        if call.total:
            (inputs,) = ctx.saved_tensors
            call.submit(lambda: call.kernel.add_weight_gradient(gradient, inputs, call.ends, call.total()))
        return call.kernel.matmul(gradient, call.prepared(), call.ends), None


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
            total = gradient_of(weight)
            if rows.is_cpu:
                total.index_add_(0, tokens, rows.to(total.dtype))
            else:  # On CUDA, index_add_ sums repeated tokens in no fixed order.
                total.index_put_((tokens,), rows.to(total.dtype), accumulate=True)

        ctx.submit(add_rows)
        return None, None, None, None
