"""Megatron's linear layers with our own matmuls, which support deferred weight gradients and LoRA adapters."""

from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, mappings
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from framework.model.nn.adapters import Adapters
from framework.model.nn.transformer_config import LayerConfig
from framework.model.ops.gradients import Linear, LinearCall
from framework.model.ops.kernels import RuntimeModule
from framework.model.ops.nf4 import NF4Columns
from framework.model.ops.padding import pad_rows
from framework.model.ops.recomputation import recomputation_for_rows


class QueuedLinear(RuntimeModule):
    """The base of our linear layers: it runs the rank's kernels, and submits weight gradients to its queue."""

    adapters: Adapters | None = None
    nf4: NF4Columns | None = None
    """Set if the weight is quantized. Each pass then makes the copy that it needs, and drops it."""
    keeps_precision = False
    """Whether it computes in its weight's dtype, whatever the mixed-precision setting."""

    def _forward_impl(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        allreduce_dgrad: bool = False,
        sequence_parallel: bool = False,
        tp_group: ProcessGroup | None = None,
        **_: Any,
    ) -> Tensor:
        runtime = self.runtime
        kernels = runtime.kernels
        dtype = weight.dtype if self.keeps_precision else runtime.dtype
        kernel = kernels.fp8_linear if runtime.fp8 and not self.keeps_precision else kernels.linear

        def prepared() -> Any:
            if self.nf4:
                return kernel.prepare(self.nf4.dequantize(weight, dtype), dtype)
            return runtime.copies.get(weight, lambda: kernel.prepare(weight, dtype))

        inputs = input.to(dtype)
        recompute, saved_inputs = recomputation_for_rows(input, inputs)
        if sequence_parallel:
            inputs = mappings.gather_from_sequence_parallel_region(inputs, group=tp_group)
        elif allreduce_dgrad:
            inputs = mappings.copy_to_tensor_model_parallel_region(inputs, group=tp_group)
        lora = self.adapters.begin_pass(inputs, runtime) if self.adapters else None
        sequence_group = tp_group if sequence_parallel else None
        call = LinearCall(kernel, weight, bias, prepared, recompute, runtime.queue.submit, sequence_group, lora)
        return Linear.run(inputs, weight, call, saved_inputs)


class _ShardedLinear(QueuedLinear):
    """Without tensor parallelism, it leaves out Megatron's collectives, which would each cost an autograd node."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    skip_bias_add: bool
    tp_group: ProcessGroup

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.tp_group.size() > 1:
            return super().forward(input_)
        if self.skip_bias_add:
            return self._forward_impl(input_, self.weight), self.bias
        return self._forward_impl(input_, self.weight, self.bias), None


class ColumnLinear(_ShardedLinear, ColumnParallelLinear):
    """A linear layer whose output features are sharded over the tensor-parallel ranks."""


class RowLinear(_ShardedLinear, RowParallelLinear):
    """A linear layer whose input features are sharded over the tensor-parallel ranks."""


class ReplicatedLinear(QueuedLinear):
    """A linear layer without a bias that is replicated on every tensor-parallel rank."""

    def __init__(self, inputs: int, outputs: int, config: TransformerConfig, keeps_precision: bool = False) -> None:
        super().__init__()
        self.keeps_precision = keeps_precision
        self.weight = nn.Parameter(torch.empty(outputs, inputs, dtype=config.params_dtype))

    def forward(self, inputs: Tensor) -> Tensor:
        return self._forward_impl(inputs, self.weight)


class PlainLinear(QueuedLinear):
    """Takes the place of an `nn.Linear`, with its parameters."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features = linear.in_features
        self.out_features = linear.out_features
        self.weight = linear.weight
        self.bias = linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self._forward_impl(inputs, self.weight, self.bias)
        return outputs if torch.is_autocast_enabled(inputs.device.type) else outputs.to(inputs.dtype)


def enter_tensor_parallel(hidden: Tensor, config: LayerConfig) -> Tensor:
    """Gives every rank all the tokens, at the start of a tensor-parallel block. The backward pass sums over ranks."""
    if config.sequence_parallel:
        return mappings.gather_from_sequence_parallel_region(hidden, group=config.tp_group)
    return mappings.copy_to_tensor_model_parallel_region(hidden, group=config.tp_group)


def leave_tensor_parallel(partial_sum: Tensor, rows: int, config: LayerConfig) -> Tensor:
    """Sums the ranks' outputs, padded to `rows` rows, at the end of a tensor-parallel block."""
    partial_sum = pad_rows(partial_sum, rows)[:, None]
    if config.sequence_parallel:
        return mappings.reduce_scatter_to_sequence_parallel_region(partial_sum, group=config.tp_group)
    return mappings.reduce_from_tensor_model_parallel_region(partial_sum, group=config.tp_group)
