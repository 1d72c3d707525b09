"""Megatron's self-attention, with a short path for the usual layer."""

from typing import Any

from megatron.core.transformer import attention
from torch import Tensor

from framework.model.nn.attention import PackedAttention, PackedSeqParams
from framework.model.nn.norms import RMSNorm
from framework.model.ops.kernels import RuntimeModule
from framework.model.ops.qkv import HeadNorms


class SelfAttention(RuntimeModule, attention.SelfAttention):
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
            and not self.config.attention_output_gate
        )

    def forward(
        self, hidden_states: Tensor, attention_mask: None, packed_seq_params: PackedSeqParams, **others: Any
    ) -> Any:
        core = self.core_attention
        if not self._is_usual or (angles := core.angles(packed_seq_params)) is None:
            return attention.SelfAttention.forward(
                self, hidden_states, attention_mask, packed_seq_params=packed_seq_params, **others
            )
        qkv = self.linear_qkv(hidden_states)[0]
        qkv = qkv.reshape(qkv.shape[0], self.num_query_groups_per_partition, -1, self.config.kv_channels)
        norms = None
        if self._has_norms:
            norms = HeadNorms(self.q_layernorm.gain, self.k_layernorm.gain, self.q_layernorm.eps)
        output = core.attend_rotated(packed_seq_params, *self.runtime.kernels.split_qkv(qkv, norms, angles))
        return self.linear_proj(output.reshape(output.shape[0], 1, -1))
