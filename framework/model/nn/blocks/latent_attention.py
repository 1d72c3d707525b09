"""DeepSeek's multi-latent attention, with the parameters of Megatron's `MLASelfAttention`.

That class is not used: it needs Megatron's global process groups, and applies RoPE itself, on CUDA.
"""

from typing import Any

import torch
from megatron.core.transformer import ModuleSpec
from torch import Tensor

from framework.model.nn.block import Block
from framework.model.nn.core_attention import PackedAttention, PackedSeqParams
from framework.model.nn.linears import ColumnLinear, ReplicatedLinear, RowLinear, enter_tensor_parallel
from framework.model.nn.norms import NORMS
from framework.model.nn.transformer_config import LayerConfig
from framework.model.spec.blocks import LatentAttentionSpec


def module_spec(block: LatentAttentionSpec) -> ModuleSpec:
    return ModuleSpec(LatentAttention)


class LatentAttention(Block):
    """Multi-latent attention (MLA). Each tensor-parallel rank computes the full latents, and its heads from them."""

    def __init__(self, config: LayerConfig, layer_number: int, pg_collection: Any) -> None:
        super().__init__()
        self.config = config
        layer = config.architecture
        heads = layer.num_attention_heads
        norm = NORMS[layer.normalization]
        epsilon = layer.latent_layernorm_epsilon or layer.layernorm_epsilon
        common = {"config": config, "init_method": None, "tp_group": config.tp_group}

        def to_heads(inputs: int, size: int) -> ColumnLinear:
            # `is_expert` keeps it from communicating.
            return ColumnLinear(inputs, heads * size, bias=False, is_expert=True, **common)

        if layer.q_lora_rank:
            self.linear_q_down_proj = ReplicatedLinear(layer.hidden_size, layer.q_lora_rank, config)
            self.q_layernorm = norm(config, layer.q_lora_rank, epsilon)
            self.linear_q_up_proj = to_heads(layer.q_lora_rank, layer.head_size)
        else:
            self.linear_q_proj = to_heads(layer.hidden_size, layer.head_size)
        latent_width = layer.kv_lora_rank + layer.qk_pos_emb_head_dim
        self.linear_kv_down_proj = ReplicatedLinear(layer.hidden_size, latent_width, config)
        self.kv_layernorm = norm(config, layer.kv_lora_rank, epsilon)
        self.linear_kv_up_proj = to_heads(layer.kv_lora_rank, layer.qk_head_dim + layer.v_head_dim)
        self.core_attention = PackedAttention(config, layer_number, pg_collection, config.softmax_scale)
        self.linear_proj = RowLinear(
            heads * layer.v_head_dim,
            layer.hidden_size,
            bias=layer.add_bias_linear,
            input_is_parallel=True,
            skip_bias_add=True,
            **common,
        )

    def forward(self, hidden: Tensor, packed_seq_params: PackedSeqParams, **_: Any) -> tuple[Tensor, Tensor | None]:
        layer = self.config.architecture
        tokens = enter_tensor_parallel(hidden, self.config)[:, 0]
        if layer.q_lora_rank:
            query = self.linear_q_up_proj(self.q_layernorm(self.linear_q_down_proj(tokens)))[0]
        else:
            query = self.linear_q_proj(tokens)[0]
        latent, shared_key = self.linear_kv_down_proj(tokens).split([layer.kv_lora_rank, layer.qk_pos_emb_head_dim], -1)
        expanded = self.linear_kv_up_proj(self.kv_layernorm(latent))[0]
        sizes = [layer.qk_head_dim, layer.v_head_dim]
        key, value = expanded.unflatten(1, (-1, sum(sizes))).split(sizes, dim=-1)
        # The weights have a head's rotary channels last, and the core attention rotates the first.
        query = query.unflatten(1, (-1, layer.head_size)).roll(layer.qk_pos_emb_head_dim, dims=-1)
        key = torch.cat([shared_key[:, None].expand(-1, key.shape[1], -1), key], dim=-1)
        attended = self.core_attention(query, key, value, None, packed_seq_params=packed_seq_params)
        return self.linear_proj(attended.flatten(1)[:, None])
