"""The routed experts of a layer, computed with one grouped matmul for each of their two linear layers."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor, nn

from framework.model.nn.linears import ColumnLinear, RowLinear
from framework.model.ops.gradients import GroupedLinear, GroupedLinearCall
from framework.model.ops.kernels import RuntimeModule


class StackedWeight:
    """The weights of the same linear layer of all the experts, as one tensor of experts x outputs x inputs."""

    def __init__(self, linears: Sequence[Any]) -> None:
        self._linears = linears
        self._block: Tensor | None = None

    @property
    def first(self) -> nn.Parameter:
        return self._linears[0].weight

    @property
    def weights(self) -> list[nn.Parameter]:
        """The experts' weights. FSDP2 unshards them only during a pass, so deferred work must keep this list."""
        return [linear.weight for linear in self._linears]

    def allocate(self) -> None:
        """Makes the weights, which must be uninitialized, views of one block. That is impossible under FSDP2."""
        self._block = self.first.new_empty(len(self._linears), *self.first.shape)
        for linear, view in zip(self._linears, self._block, strict=True):
            linear.weight.data = view

    def value(self, dtype: torch.dtype) -> Tensor:
        stacked = torch.stack([*self.weights]) if self._block is None else self._block
        return stacked.to(dtype)


def stacked_gradient(weights: Sequence[nn.Parameter]) -> Tensor:
    """Returns the block of which these weights' gradients are views, and allocates it if they have none."""
    first = weights[0]
    if first.grad is None:
        block = first.new_zeros(len(weights), *first.shape, dtype=first.grad_dtype)
        for weight, view in zip(weights, block, strict=True):
            weight.grad = view
    assert first.grad is not None and first.grad._base is not None
    return first.grad._base


class GroupedMLP(RuntimeModule, SequentialMLP):
    """Megatron's `SequentialMLP` with grouped matmuls. With custom linear layers it keeps Megatron's loop."""

    local_experts: Any

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        layers = [[getattr(mlp, name) for mlp in self.local_experts] for name in ("linear_fc1", "linear_fc2")]
        can_group = [type(linears[0]) for linears in layers] == [ColumnLinear, RowLinear]
        self.stacks = [StackedWeight(linears) for linears in layers] * can_group

    def forward(self, rows: Tensor, ends: Tensor, gates: Tensor) -> Tensor:
        """Runs the experts on `rows`, sorted by expert up to each of `ends`, and weights each row by its gate."""
        if not self.stacks:
            return super().forward(rows, ends.diff(prepend=ends.new_zeros(1)), gates)[0]
        fc1, fc2 = (functools.partial(self._linear, stack, ends) for stack in self.stacks)
        # Megatron's MLP implements all the activations, so its forward pass is run around the grouped matmuls.
        one = self.local_experts[0]
        grouped = SimpleNamespace(
            config=one.config, activation_func=one.activation_func, linear_fc1=fc1, linear_fc2=fc2
        )
        return MLP.forward(grouped, rows, gates)[0]

    def _linear(self, stack: StackedWeight, ends: Tensor, inputs: Tensor) -> tuple[Tensor, None]:
        runtime, prepared = self.runtime, functools.partial(stack.value, self.runtime.dtype)
        if stack.first.dtype != runtime.dtype:
            prepared = functools.partial(runtime.copies.get, stack.first, prepared)
        call = GroupedLinearCall(
            runtime.kernels.grouped_linear,
            ends,
            prepared,
            total=functools.partial(stacked_gradient, stack.weights) if stack.first.requires_grad else None,
            submit=functools.partial(runtime.queue.submit, self),
        )
        return GroupedLinear.apply(inputs.to(runtime.dtype), call), None
