"""The routed experts of a layer, computed with one grouped matmul for each of their two linear layers."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor

from framework.errors import UserError
from framework.model.nn.linears import ColumnLinear, RowLinear
from framework.model.ops import experts
from framework.model.ops.gradients import GroupedLinear, GroupedLinearCall
from framework.model.ops.kernels import RuntimeModule
from framework.model.ops.nf4 import NF4Columns
from framework.model.ops.padding import ALIGNMENT
from framework.model.spec.validation import KEY


def _stacked(tensors: Sequence[Any]) -> Tensor:
    """Views the weights or gradients of one linear layer of all the experts as experts x outputs x inputs.

    It copies nothing, since a bucket lays them out at equal distances.
    """
    first, last = tensors[0].detach(), tensors[-1]
    distance = (last.storage_offset() - first.storage_offset()) // max(1, len(tensors) - 1) or first.numel()
    return first.as_strided((len(tensors), *first.shape), (distance, *first.stride()))


class GroupedMLP(RuntimeModule, SequentialMLP):
    """Megatron's `SequentialMLP` with grouped matmuls. With custom linear layers it keeps Megatron's loop."""

    local_experts: Any
    config: Any
    tp_group: Any

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        layers = [[getattr(mlp, name) for mlp in self.local_experts] for name in ("linear_fc1", "linear_fc2")]
        can_group = [type(linears[0]) for linears in layers] == [ColumnLinear, RowLinear]
        if self.config.add_bias_linear and not can_group:
            raise UserError(f"{KEY}.layer_spec gives experts linear layers of its own, which cannot have biases.")
        self._layers = layers * can_group

    def forward(self, rows: Tensor, ends: Tensor, gates: Tensor) -> Tensor:
        """Runs the experts on `rows`, sorted by expert up to each of `ends`, and weights each row by its gate."""
        if not self._layers:
            return super().forward(rows, ends.diff(prepend=ends.new_zeros(1)), gates)[0]
        fc1, fc2 = self._layers
        is_of_expert = _membership(len(rows), ends) if self.config.add_bias_linear else None
        # Each tensor-parallel rank adds its share of the last bias, since their outputs are summed later.
        shares = None if is_of_expert is None else is_of_expert * (gates[:, None] / self.tp_group.size())
        # Megatron's MLP implements all the activations, so its forward pass is run around the grouped matmuls.
        one = self.local_experts[0]
        grouped = SimpleNamespace(
            config=one.config,
            activation_func=one.activation_func,
            linear_fc1=functools.partial(self._linear, fc1, ends, is_of_expert),
            linear_fc2=functools.partial(self._linear, fc2, ends, shares),
        )
        return MLP.forward(grouped, rows, gates)[0]

    def _linear(
        self, linears: Sequence[Any], ends: Tensor, bias_weights: Tensor | None, inputs: Tensor
    ) -> tuple[Tensor, None]:
        """`bias_weights`, rows x experts, says how much of each expert's bias a row gets."""
        kernel, inputs, first = self.runtime.kernels.grouped_linear, inputs.to(self.runtime.dtype), linears[0]
        outputs = self._matmul(kernel, inputs, [linear.weight for linear in linears], ends, first.nf4)
        if adapters := first.adapters:
            down, up = ([getattr(linear, name) for linear in linears] for name in adapters.attributes[0])
            kernel = experts.reference if len(down[0]) % ALIGNMENT else kernel  # `grouped_mm` would refuse.
            low = self._matmul(kernel, adapters.dropout()(inputs), down, ends)
            outputs = outputs + self._matmul(kernel, low * adapters.scales[0], up, ends)
        if bias_weights is not None:  # As a matmul, the gradient is summed in a fixed order on CUDA too.
            biases = torch.stack([linear.bias for linear in linears])
            outputs = outputs + bias_weights.to(outputs.dtype) @ biases.to(outputs.dtype)
        return outputs, None

    def _matmul(
        self,
        kernel: experts.GroupedLinearKernel,
        inputs: Tensor,
        weights: Sequence[Any],
        ends: Tensor,
        nf4: NF4Columns | None = None,
    ) -> Tensor:
        runtime = self.runtime

        def prepared() -> Tensor:
            if nf4:
                return nf4.dequantize(_stacked(weights), runtime.dtype)
            return runtime.copies.get(weights[0], lambda: _stacked(weights).to(runtime.dtype))

        total = (lambda: _stacked([weight.grad for weight in weights])) if weights[0].requires_grad else None
        return GroupedLinear.apply(inputs, GroupedLinearCall(kernel, ends, prepared, total, runtime.queue.submit))


def _membership(rows: int, ends: Tensor) -> Tensor:
    """Whether each row is each expert's, as rows x experts."""
    numbers = torch.arange(rows, device=ends.device)[:, None]
    return (numbers < ends) & (numbers >= F.pad(ends[:-1], (1, 0)))
