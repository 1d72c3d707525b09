"""Autograd functions for matmuls and embeddings that accumulate weight gradients in place, at once or deferred.

Autograd would allocate a fresh gradient for each weight and microbatch, and cannot be told to leave weight
gradients for later without computing some matmuls twice. So these functions return input gradients only,
and hand the work for the weight to a `GradientQueue`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from framework.model.ops.experts import GroupedLinearKernel
from framework.model.ops.function import Function
from framework.model.ops.linear import LinearKernel, add_weight_gradient, gradient_of
from framework.model.ops.lora import LoraCall
from framework.system.compat import all_gather_single

Work = Callable[[], None]
Deferred = list[Work]
"""Deferred weight-gradient computations."""


class GradientQueue:
    """Runs weight-gradient computations at once or, inside `deferring`, collects them for later."""

    def __init__(self) -> None:
        self._deferred: Deferred | None = None

    def submit(self, work: Work) -> None:
        if self._deferred is None:
            work()
        else:
            self._deferred.append(work)

    @contextmanager
    def deferring(self, into: Deferred) -> Iterator[None]:
        self._deferred = into
        try:
            yield
        finally:
            self._deferred = None

    @torch.no_grad()
    def finish(self, deferred: Deferred) -> None:
        """Runs the deferred computations in order, and frees each one's tensors as soon as it is done."""
        deferred.reverse()
        while deferred:
            deferred.pop()()


class LinearCall(NamedTuple):
    """What both passes of `Linear` need. It holds no activations, which checkpointing could not free."""

    kernel: LinearKernel
    weight: Tensor
    bias: Tensor | None
    prepared: Callable[[], Any]
    """Returns the weight as the kernel takes it. Under ZeRO 3, the backward pass must prepare it again."""
    recompute: Callable[..., Tensor]
    """Recomputes the inputs, or under sequence parallelism this rank's share of them, from what was saved."""
    submit: Callable[[Work], None]
    sequence_group: dist.ProcessGroup | None
    """The sequence-parallel group. Each rank saves only its own tokens, and all-gathers for the weight gradient."""
    lora: LoraCall | None


class Linear(Function):
    """A linear layer and its adapters, in the dtype of `inputs`. It saves what recomputes them, if a weight trains."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, call: LinearCall, saved_inputs: Sequence[Tensor]) -> Tensor:
        """Autograd is given `weight` so that it makes a backward pass even if the inputs need none."""
        rows = inputs.flatten(0, -2)
        bias = None if call.bias is None else call.bias.to(inputs.dtype)
        outputs = call.kernel.forward(rows, call.prepared(), bias)
        low = call.lora.forward(rows, outputs) if call.lora else None
        if call.lora or weight.requires_grad:
            ctx.save_for_backward(low, *saved_inputs)
        ctx.call = call
        return outputs.resize_(*inputs.shape[:-1], outputs.shape[1])  # A view made here could not be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        call = ctx.call
        rows = gradient.flatten(0, -2)
        low, *saved_inputs = ctx.saved_tensors or [None]
        if call.weight.requires_grad:
            call.submit(functools.partial(_add_gradients, call, rows, call.recompute(*saved_inputs)))
        for_inputs = call.kernel.input_gradient(rows, call.prepared())
        if call.lora:
            inputs = _all_rows(call.recompute(*saved_inputs), call.sequence_group)
            call.lora.backward(rows, inputs, low, for_inputs)
        return for_inputs.view(*gradient.shape[:-1], for_inputs.shape[1]), None, None, None


def _add_gradients(call: LinearCall, gradient: Tensor, own_inputs: Tensor) -> None:
    add_weight_gradient(call.kernel, call.weight, gradient, _all_rows(own_inputs, call.sequence_group))
    if call.bias is not None:
        gradient_of(call.bias).add_(gradient.sum(dim=0, dtype=call.bias.grad_dtype))


def _all_rows(own: Tensor, sequence_group: dist.ProcessGroup | None) -> Tensor:
    if sequence_group is None:
        return own
    rows = own.new_empty(len(own) * sequence_group.size(), own.shape[1])
    all_gather_single(rows, own.contiguous(), sequence_group)
    return rows


@dataclass(frozen=True)
class GroupedLinearCall:
    """The arguments of `GroupedLinear` other than its inputs."""

    kernel: GroupedLinearKernel
    ends: Tensor
    prepared: Callable[[], Tensor]
    """Returns all the experts' weights, in the dtype of the inputs."""
    total: Callable[[], Tensor] | None
    """Returns their accumulated gradient. It is `None` if they are frozen."""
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
        ctx.arguments = tokens, trained, weight, submit
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None, None]:
        tokens, trained, weight, submit = ctx.arguments
        rows = gradient.masked_fill(~trained[:, None], 0.0)

        def add_rows() -> None:
            total = gradient_of(weight)
            if rows.is_cpu:
                total.index_add_(0, tokens, rows.to(total.dtype))
            else:  # On CUDA, index_add_ sums repeated tokens in no fixed order.
                total.index_put_((tokens,), rows.to(total.dtype), accumulate=True)

        submit(add_rows)
        return None, None, None, None
