"""Self-attention with grouped queries."""

import math
from dataclasses import replace

from framework.model.spec.architecture import Architecture
from framework.model.spec.blocks.base import ATTENTION_SLOT, BlockSpec, Heads, KernelInputs, Parameters, norm_parameters
from framework.model.spec.parameter import COLUMNS, ROWS, ParameterSpec
from framework.model.spec.tensor_shard import shard_range


class AttentionSpec(BlockSpec):
    """Attention whose queries, keys and values come from one fused linear layer."""

    slot = ATTENTION_SLOT
    hf_names = {"linear_proj": "o_proj"}

    @staticmethod
    def is_in(layer: Architecture) -> bool:
        return layer.num_attention_heads > 0 and not layer.multi_latent_attention

    @property
    def key_value_heads(self) -> int:
        return self.layer.num_query_groups

    @property
    def value_size(self) -> int:
        """The number of channels in a value head."""
        return self.layer.kv_channels

    @property
    def values_are_keys(self) -> bool:
        return self.layer.global_attention is not None and self.layer.global_attention.values_are_keys

    def parameters(self) -> Parameters:
        layer = self.layer
        has_bias = layer.add_qkv_bias or layer.add_bias_linear
        width = self._qkv_width - (self.key_value_heads * self.value_size if self.values_are_keys else 0)
        yield from self._linear("linear_qkv", (width, layer.hidden_size), ROWS, has_bias)
        yield from self._output_parameters()
        if not layer.qk_layernorm:
            return
        for norm, heads in ("q_layernorm", layer.num_attention_heads), ("k_layernorm", self.key_value_heads):
            if layer.qk_layernorm_across_heads:
                yield f"{norm}.weight", ParameterSpec((heads * layer.head_size,), ROWS)
            else:
                yield from norm_parameters(layer, norm, layer.head_size, partial=True)

    def with_projections(self, module: str, spec: ParameterSpec) -> ParameterSpec:
        if module != "linear_qkv":
            return super().with_projections(module, spec)
        keys = self.layer.num_query_groups * self.layer.kv_channels
        others = {"k_proj": keys} if self.values_are_keys else {"k_proj": keys, "v_proj": keys}
        projections = {"q_proj": spec.shape[0] - sum(others.values()), **others}
        return replace(spec, projections=projections, groups=self.layer.num_query_groups)

    def saved_activations(self, tp: int) -> float:
        saved = self._qkv_width + self._output_width
        if self.layer.qk_layernorm:  # The norms save the queries and keys a second time.
            saved += self._qkv_width - self.key_value_heads * self.value_size
        if self.layer.value_layernorm:
            saved += self.key_value_heads * self.value_size
        if self.layer.gated_attention:  # The gates' sigmoid, and the gated output.
            saved += 2 * self._output_width
        return saved / tp

    def mixing_flops(self, sample_tokens: float) -> float:
        keys = mean_keys(sample_tokens, self.layer.sliding_window)
        return 2 * self.layer.num_attention_heads * (self.layer.head_size + self.value_size) * keys

    def heads(self, tp: int) -> Heads:
        layer = self.layer
        queries = max(1, layer.num_attention_heads // tp)
        return Heads(queries, max(1, self.key_value_heads // tp), layer.head_size, layer.rotary_size)

    def kernel_inputs(self, tp: int) -> KernelInputs:
        layer = self.layer
        heads = self.heads(tp)
        if not layer.qk_layernorm or (splits_qkv(layer) and not layer.other_fields.get("no_rope_freq")):
            return KernelInputs(heads)
        counts = heads.queries, heads.groups
        shapes = [
            (1, count * heads.size) if layer.qk_layernorm_across_heads else (1, count, heads.size) for count in counts
        ]
        return KernelInputs(heads, norms=[(shape, layer.layernorm_epsilon) for shape in shapes])

    def tp_sizes(self) -> list[tuple[str, int]]:
        return [("key-value heads", self.key_value_heads)]

    @property
    def cp_heads(self) -> int:
        return self.layer.num_attention_heads

    def cp_exchange(self, tp: int, cp: int) -> tuple[int, int]:
        heads = self.layer.num_attention_heads // tp
        # A key-value head is repeated if its query heads go to several ranks.
        group = self.layer.num_attention_heads // self.key_value_heads
        queries_per_key = math.gcd(group, *(shard_range(heads, rank, cp)[1] for rank in range(cp)))
        keys_and_values = heads // queries_per_key * (self.layer.head_size + self.value_size)
        return heads * self.layer.head_size + keys_and_values, heads * self.value_size

    @property
    def length_limits(self) -> tuple[int, ...]:
        """Beyond LongRoPE's original context, all of a sample's keys get other angles."""
        rope = self.layer.rope_scaling
        return (rope.original_max_position_embeddings,) if rope and rope.rope_type == "longrope" else ()

    @property
    def _qkv_width(self) -> int:
        queries = self.layer.num_attention_heads * self.layer.head_size
        gates = queries if self.layer.gated_attention or self.layer.other_fields.get("attention_output_gate") else 0
        return queries + gates + self.key_value_heads * (self.layer.head_size + self.value_size)

    @property
    def _output_width(self) -> int:
        return self.layer.num_attention_heads * self.value_size

    def _output_parameters(self) -> Parameters:
        layer = self.layer
        if layer.attention_sinks:
            yield "core_attention.sinks", ParameterSpec((layer.num_attention_heads,), ROWS)
        yield from self._linear("linear_proj", (layer.hidden_size, self._output_width), COLUMNS, layer.add_bias_linear)


def splits_qkv(model: Architecture) -> bool:
    """Whether one kernel, `split_qkv`, can split, normalize and rotate the heads of this model's attention."""
    has_other_norms = model.qk_layernorm and (model.normalization != "RMSNorm" or model.qk_layernorm_across_heads)
    is_unusual = has_other_norms or any(map(model.other_fields.get, ("qk_l2_norm", "attention_output_gate")))
    return bool(model.rotary_size) and not (is_unusual or model.multi_latent_attention)


def mean_keys(sample_tokens: float, window: int | None) -> float:
    """The mean number of tokens that a token of such a sample attends to."""
    if not sample_tokens:
        return 0.0
    most = min(window or sample_tokens, sample_tokens)
    return most - most**2 / (2 * sample_tokens)
