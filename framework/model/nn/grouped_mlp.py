"""The routed experts of a layer, computed with one grouped matmul for each of their two linear layers."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from framework.errors import UserError
from framework.model.nn.linears import ColumnLinear, RowLinear
from framework.model.nn.transformer_config import LayerConfig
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
    first = tensors[0].detach()
    distance = (tensors[-1].storage_offset() - first.storage_offset()) // max(1, len(tensors) - 1) or first.numel()
    return first.as_strided((len(tensors), *first.shape), (distance, *first.stride()))


class GroupedMLP(RuntimeModule):
    """Runs a rank's experts together. If a user has replaced their linear layers, it runs them one by one."""

    def __init__(self, config: LayerConfig, local_experts: Sequence[Any]) -> None:
        super().__init__()
        self.config = config
        self.local_experts: Any = nn.ModuleList(local_experts)
        self._fc1 = [expert.linear_fc1 for expert in local_experts]
        self._fc2 = [expert.linear_fc2 for expert in local_experts]
        self._can_group = type(self._fc1[0]) is ColumnLinear and type(self._fc2[0]) is RowLinear
        if config.add_bias_linear and not self._can_group:
            raise UserError(f"{KEY}.layer_spec gives experts linear layers of its own, which cannot have biases.")

    def forward(self, rows: Tensor, ends: Tensor, gates: Tensor) -> Tensor:
        """Runs the experts on `rows`, sorted by expert up to each of `ends`, and weights each row by its gate."""
        if not self._can_group:
            counts = ends.diff(prepend=ends.new_zeros(1)).tolist()
            parts = zip(self.local_experts, rows.split(counts), gates.split(counts), strict=True)
            return torch.cat([expert(own_rows, own_gates)[0] for expert, own_rows, own_gates in parts])
        is_of_expert = _membership(len(rows), ends) if self.config.add_bias_linear else None
        # Each tensor-parallel rank adds its share of the last bias, since their outputs are summed later.
        shares = None if is_of_expert is None else is_of_expert * (gates[:, None] / self.config.tp_group.size())
        inner = self._linear(self._fc1, rows, ends, is_of_expert)
        return self._linear(self._fc2, self.local_experts[0].activation(inner, gates), ends, shares)

    def _linear(self, linears: Sequence[Any], inputs: Tensor, ends: Tensor, bias_weights: Tensor | None) -> Tensor:
        """`bias_weights`, rows x experts, says how much of each expert's bias a row gets."""
        kernel = self.runtime.kernels.grouped_linear
        inputs = inputs.to(self.runtime.dtype)
        first = linears[0]
        outputs = self._matmul(kernel, inputs, [linear.weight for linear in linears], ends, first.nf4)
        if adapters := first.adapters:
            down, up = ([getattr(linear, name) for linear in linears] for name in adapters.attributes[0])
            kernel = experts.reference if len(down[0]) % ALIGNMENT else kernel  # `grouped_mm` would refuse.
            low = self._matmul(kernel, adapters.dropout()(inputs), down, ends)
            outputs = outputs + self._matmul(kernel, low * adapters.scales[0], up, ends)
        if bias_weights is not None:  # As a matmul, the gradient is summed in a fixed order on CUDA too.
            biases = torch.stack([linear.bias for linear in linears])
            outputs = outputs + bias_weights.to(outputs.dtype) @ biases.to(outputs.dtype)
        return outputs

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
