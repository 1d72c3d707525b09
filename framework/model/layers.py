"""Megatron's transformer layer, with the parts that we plug into it."""

import functools
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, mappings
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils.checkpoint import checkpoint

from framework.model.architecture import HEAD_NORMS, Architecture
from framework.model.attention import PackedAttention
from framework.model.gradients import GradientQueue, Linear, product_dtype
from framework.model.randomness import generator


class QueuedLinear(nn.Module):
    """Replaces the product in Megatron's linear layers, which can neither wait nor autocast on a CPU."""

    queue: GradientQueue

    def _forward_impl(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        allreduce_dgrad: bool,
        sequence_parallel: bool,
        tp_group: ProcessGroup | None,
        **_: Any,
    ) -> Tensor:
        inputs, submit = input.to(product_dtype(weight)), functools.partial(self.queue.submit, self)
        if sequence_parallel:
            inputs = mappings.gather_from_sequence_parallel_region(inputs, group=tp_group)
        elif allreduce_dgrad:
            inputs = mappings.copy_to_tensor_model_parallel_region(inputs, group=tp_group)
        return Linear.apply(inputs, weight, bias, submit, tp_group if sequence_parallel else None)


class _ColumnLinear(QueuedLinear, ColumnParallelLinear):
    pass


class _RowLinear(QueuedLinear, RowParallelLinear):
    pass


class RMSNorm(nn.RMSNorm):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        """Under autocast, queries and keys come in another dtype than the weight's."""
        return super().forward(inputs.to(self.weight.dtype)).to(inputs.dtype)


class _Layer(TransformerLayer):
    """Knows its number in the whole model. To recompute it uses torch's checkpoint, as Megatron's needs CUDA."""

    def __init__(self, *, offset: int, recompute: bool, layer_number: int, **arguments: Any) -> None:
        super().__init__(layer_number=offset + layer_number, **arguments)
        self._recompute = recompute
        for name in "self_attn_bda", "mlp_bda":
            delattr(self, name)
            setattr(self, name, lambda training, fused: self._add_to_residual)

    def forward(self, hidden_states: Tensor, **arguments: Any) -> Any:
        if self._recompute and self.training:
            return checkpoint(self._forward, hidden_states, use_reentrant=False, preserve_rng_state=False, **arguments)
        return self._forward(hidden_states, **arguments)

    def _forward(self, hidden_states: Tensor, **arguments: Any) -> Any:
        if self.hidden_dropout and self.training:
            tokens = self.pg_collection.tp.rank() if self.config.sequence_parallel else 0
            seed = arguments["packed_seq_params"].seed
            self._generator = generator(hidden_states.device, *seed, "hidden", self.layer_number, tokens)
        return super().forward(hidden_states, **arguments)

    def _add_to_residual(self, output_and_bias: tuple[Tensor, None], residual: Tensor, dropout: float) -> Tensor:
        """Megatron's own rounds the residual stream to the dtype of autocast."""
        output = output_and_bias[0]
        if dropout and self.training:
            output = (
                output * torch.empty_like(output).bernoulli_(1 - dropout, generator=self._generator) / (1 - dropout)
            )
        return residual + output


def layer_spec(architecture: Architecture, offset: int, recompute: bool) -> ModuleSpec:
    head_norms = dict.fromkeys(HEAD_NORMS, RMSNorm if architecture.qk_layernorm else None)
    attention = SelfAttentionSubmodules(
        linear_qkv=_ColumnLinear, core_attention=PackedAttention, linear_proj=_RowLinear, **head_norms
    )
    mlp = MLPSubmodules(linear_fc1=_ColumnLinear, linear_fc2=_RowLinear)
    return ModuleSpec(
        _Layer,
        params={"offset": offset, "recompute": recompute},
        submodules=TransformerLayerSubmodules(
            input_layernorm=RMSNorm,
            self_attention=ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.causal}, attention),
            pre_mlp_layernorm=RMSNorm,
            mlp=ModuleSpec(MLP, {"ffn_hidden_size": architecture.ffn_hidden_size}, mlp),
        ),
    )
