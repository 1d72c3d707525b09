"""Megatron's self-attention, with a short path for the usual layer."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import ModuleSpec, attention
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor

from framework.errors import UserError
from framework.model.nn.block import Block
from framework.model.nn.core_attention import PackedAttention, PackedSeqParams
from framework.model.nn.linears import ColumnLinear, RowLinear
from framework.model.nn.norms import NORMS, HeadsRMSNorm, L2Norm, RMSNorm
from framework.model.ops.qkv import HeadNorms
from framework.model.spec.blocks import AttentionSpec
from framework.model.spec.validation import KEY


def module_spec(block: AttentionSpec) -> ModuleSpec:
    layer = block.layer
    submodules = attention.SelfAttentionSubmodules(
        linear_qkv=ColumnLinear, core_attention=PackedAttention, linear_proj=RowLinear
    )
    if block.values_are_keys:
        submodules.linear_qkv = _without_values
    if layer.qk_layernorm_across_heads:
        submodules.q_layernorm = ModuleSpec(HeadsRMSNorm, {"heads": layer.num_attention_heads})
        submodules.k_layernorm = ModuleSpec(HeadsRMSNorm, {"heads": block.key_value_heads})
    elif layer.qk_layernorm:
        submodules.q_layernorm = submodules.k_layernorm = NORMS[layer.normalization]
    elif layer.other_fields.get("qk_l2_norm"):
        submodules.q_layernorm = submodules.k_layernorm = L2Norm
    return ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.causal}, submodules)


def _without_values(inputs: int, outputs: int, config: Any, **others: Any) -> ColumnLinear:
    return ColumnLinear(inputs, outputs - config.num_query_groups * config.kv_channels, config=config, **others)


class SelfAttention(Block, attention.SelfAttention, starts_with_matmul=True):
    """Splits, normalizes and rotates the heads in one operation. Any subclass or other submodule prevents that."""

    config: Any
    core_attention: Any
    q_layernorm: Any
    k_layernorm: Any
    linear_qkv: Any
    linear_proj: Any
    num_query_groups_per_partition: int

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        norms = self.q_layernorm, self.k_layernorm
        self._has_norms = all(type(norm) is RMSNorm for norm in norms) and norms[0].eps == norms[1].eps
        self._is_usual = (
            type(self) is SelfAttention
            and (self._has_norms or norms == (None, None))
            and type(self.core_attention).forward is PackedAttention.forward
            and not self.config.architecture.other_fields.get("attention_output_gate")
        )
        layer = self.config.architecture
        self._values_are_keys = AttentionSpec(layer).values_are_keys
        ours = [key for key in ("gated_attention", "value_layernorm", "global_attention") if getattr(layer, key)]
        if ours and not (self._is_usual and self.core_attention.rope):
            raise UserError(
                f"{KEY}.{ours[0]} needs RoPE in every layer, and RMSNorm of each head or no norm. It does not "
                "work with attention_output_gate, or with an attention of your own."
            )

    def forward(
        self, hidden_states: Tensor, attention_mask: None, packed_seq_params: PackedSeqParams, **others: Any
    ) -> Any:
        core = self.core_attention
        angles = core.angles(packed_seq_params) if self._is_usual else None
        if angles is None:
            return attention.SelfAttention.forward(
                self, hidden_states, attention_mask, packed_seq_params=packed_seq_params, **others
            )
        qkv = self.linear_qkv(hidden_states)[0]
        qkv = qkv.reshape(qkv.shape[0], self.num_query_groups_per_partition, -1, self.config.kv_channels)
        gates = None
        layer = self.config.architecture
        if self._values_are_keys:
            qkv = torch.cat([qkv, qkv[:, :, -1:]], dim=2)
        if layer.gated_attention:
            gates = qkv[:, :, 1:-2:2].sigmoid().flatten(1, 2)
            qkv = torch.cat([qkv[:, :, :-2:2], qkv[:, :, -2:]], dim=2)
        norms = None
        if self._has_norms:
            norms = HeadNorms(self.q_layernorm.gain, self.k_layernorm.gain, self.q_layernorm.eps)
        query, key, value = self.runtime.kernels.split_qkv(qkv, norms, angles)
        if layer.value_layernorm:
            value = F.rms_norm(value, value.shape[-1:], eps=layer.layernorm_epsilon)
        output = core.attend_rotated(packed_seq_params, query, key, value)
        output = output if gates is None else output * gates
        return self.linear_proj(output.reshape(output.shape[0], 1, -1))
