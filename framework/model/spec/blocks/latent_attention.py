"""DeepSeek's multi-latent attention (MLA)."""

from framework.model.spec.architecture import Architecture
from framework.model.spec.blocks.attention import AttentionSpec
from framework.model.spec.blocks.base import KernelInputs, Parameters, norm_parameters
from framework.model.spec.parameter import ROWS


class LatentAttentionSpec(AttentionSpec):
    """Attention whose keys and values, and maybe queries, are expanded from narrow latents that are not sharded."""

    hf_names = {
        "linear_q_proj": "q_proj",
        "linear_q_down_proj": "q_a_proj",
        "linear_q_up_proj": "q_b_proj",
        "linear_kv_down_proj": "kv_a_proj_with_mqa",
        "linear_kv_up_proj": "kv_b_proj",
        "linear_proj": "o_proj",
    }

    @staticmethod
    def is_in(layer: Architecture) -> bool:
        return layer.num_attention_heads > 0 and layer.multi_latent_attention

    @property
    def key_value_heads(self) -> int:
        return self.layer.num_attention_heads

    @property
    def value_size(self) -> int:
        return self.layer.v_head_dim

    def parameters(self) -> Parameters:
        layer = self.layer
        if layer.q_lora_rank:
            yield from self._linear("linear_q_down_proj", (layer.q_lora_rank, layer.hidden_size), None)
            yield from norm_parameters(layer, "q_layernorm", layer.q_lora_rank, partial=True)
            yield from self._linear("linear_q_up_proj", (self._query_width, layer.q_lora_rank), ROWS)
        else:
            yield from self._linear("linear_q_proj", (self._query_width, layer.hidden_size), ROWS)
        yield from self._linear("linear_kv_down_proj", (self._latent_width, layer.hidden_size), None)
        yield from norm_parameters(layer, "kv_layernorm", layer.kv_lora_rank, partial=True)
        yield from self._linear("linear_kv_up_proj", (self._expanded_width, layer.kv_lora_rank), ROWS)
        yield from self._output_parameters()

    def saved_activations(self, tp: int) -> float:
        """What is expanded from a latent is saved twice: as it comes, and rearranged into heads."""
        layer = self.layer
        latents = min(self._latent_width, layer.hidden_size) + min(layer.q_lora_rank or 0, layer.hidden_size)
        queries = 2 * self._query_width if layer.q_lora_rank else self._query_width
        return (queries + 2 * self._expanded_width + self._output_width) / tp + latents

    def kernel_inputs(self, tp: int) -> KernelInputs:
        layer = self.layer
        eps = layer.latent_layernorm_epsilon or layer.layernorm_epsilon
        ranks = filter(None, [layer.q_lora_rank, layer.kv_lora_rank])
        return KernelInputs(self.heads(tp), norms=[((rank,), eps) for rank in ranks])

    @property
    def _query_width(self) -> int:
        return self.layer.num_attention_heads * self.layer.head_size

    @property
    def _latent_width(self) -> int:
        """The latent of the keys and values, and the rotary part of the keys, which all heads share."""
        return self.layer.kv_lora_rank + self.layer.qk_pos_emb_head_dim

    @property
    def _expanded_width(self) -> int:
        return self.layer.num_attention_heads * (self.layer.qk_head_dim + self.value_size)
