"""A model's architecture, and the layers that a pipeline stage holds, as plain data."""

import math
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, with_config

from framework.config.settings import Count, CountOrZero, NonNegative, Pieces, Positive, Size
from framework.model.spec.transformers_model import TransformersModel

Dropout = Annotated[float, Field(ge=0, lt=1)]
InitMethod = Literal["normal", "scaled_normal", "xavier_uniform"]

EMBEDDING = "embedding.word_embeddings.weight"
HEAD = "output_layer.weight"
HEAD_BIAS = "output_layer.bias"
FINAL_NORM = "decoder.final_layernorm.weight"
LAYER_SCALAR = "layer_scalar"
POSITIONS = "embedding.position_embeddings.weight"

TRAINING_ONLY = (
    "hidden_dropout",
    "attention_dropout",
    "embedding_dropout",
    "moe_router_load_balancing_type",
    "moe_aux_loss_coeff",
    "moe_z_loss_coeff",
    "moe_expert_capacity_factor",
    "moe_pad_expert_input_to_capacity",
    "moe_token_drop_policy",
)
"""The fields of `Architecture` that do not affect evaluation, generation or export."""


@dataclass(frozen=True)
class RopeScaling:
    """RoPE scaling, which extends the context length. The fields are named as in a Hugging Face config."""

    rope_type: Literal["linear", "llama3", "yarn", "longrope"]
    factor: Positive
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Count = 8192
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive | None = None
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()

    def to_hf(self) -> dict[str, Any]:
        """The `rope_scaling` entry of a Hugging Face config, with only the keys that this type reads."""
        keys = {
            "linear": (),
            "llama3": ("original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
            "yarn": ("original_max_position_embeddings", "beta_fast", "beta_slow", "truncate", "attention_factor"),
            "longrope": ("original_max_position_embeddings", "short_factor", "long_factor", "attention_factor"),
        }
        return {name: getattr(self, name) for name in ("rope_type", "factor", *keys[self.rope_type])}


@dataclass(frozen=True)
class LayerOverride:
    """Sizes in which some layers differ from the rest. 0 heads means no attention, and a width of 0 no MLP."""

    layers: tuple[CountOrZero, ...]
    num_attention_heads: CountOrZero | None = None
    num_query_groups: Count | None = None
    ffn_hidden_size: CountOrZero | None = None


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class LinearAttention:
    """The sizes of Gated DeltaNet, which some layers have in place of attention."""

    num_key_heads: Pieces
    num_value_heads: Pieces
    key_head_dim: Pieces
    value_head_dim: Pieces
    conv_kernel_dim: Pieces = 4
    full_attention_layers: tuple[CountOrZero, ...] = ()
    """The layers that keep their attention."""
    fuses_output_gate: bool = False
    """Whether the output's gate comes from the linear layer of the queries, keys and values, as in Qwen3-Next."""


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class GlobalAttention:
    """How the attention of the layers without a window differs, as in Gemma 4."""

    kv_channels: Pieces
    num_query_groups: Count
    values_are_keys: bool = False
    """Whether one projection gives both. They still differ in their norms, and in RoPE."""
    rotated_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of RoPE's frequencies that are not 0, from the highest."""


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Architecture:
    """The hyperparameters of a decoder-only transformer, by default Llama. Fields have megatron-core's names."""

    num_layers: Pieces
    hidden_size: Size
    ffn_hidden_size: Size
    num_attention_heads: Pieces
    num_query_groups: Count
    kv_channels: Pieces
    vocab_size: Size
    max_sequence_length: Size
    share_embeddings_and_output_weights: bool
    layernorm_epsilon: Positive
    init_method_std: Positive
    rotary_base: Positive
    rope_scaling: RopeScaling | None = None
    padding_idx: int | None = None
    """The pad token. As in `transformers`, looking it up gives its embedding row no gradient."""

    normalization: Literal["RMSNorm", "LayerNorm"] = "RMSNorm"
    layernorm_zero_centered_gamma: bool = False
    qk_layernorm: bool = False
    qk_layernorm_across_heads: bool = False
    """Whether those two norms take all of a token's heads at once, as in OLMo 2."""
    norm_position: Literal["pre", "post", "both"] = "pre"
    """Whether attention and the MLP have a norm on their input, on their output, or on both."""
    activation_func: Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "squared_relu"] = "silu"
    gated_linear_unit: bool = True
    add_qkv_bias: bool = False
    add_bias_linear: bool = False
    add_mlp_bias: bool = False
    hidden_dropout: Dropout = 0.0
    attention_dropout: Dropout = 0.0
    embedding_dropout: Dropout = 0.0

    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    """The factor on what attention and the MLP add to the residual stream."""
    has_layer_scalars: bool = False
    """Whether each layer multiplies the whole stream by a stored constant, as in Gemma 4."""
    logits_scaling: Positive = 1.0
    """The logits are divided by it."""
    final_logit_softcapping: Positive | None = None
    """The bound c with which the logits become c tanh(logits / c)."""

    sliding_window: Count | None = None
    """The most tokens that a query attends to, itself included."""
    sliding_window_layers: tuple[Literal[0, 1], ...] | None = None
    """For each layer, whether it has the window. By default all do."""
    attention_sinks: bool = False
    """Whether each head learns a logit that joins its softmax and has no value, as in gpt-oss."""
    gated_attention: bool = False
    """Whether each query head is followed by a gate for its output, as in Qwen3.5."""
    value_layernorm: bool = False
    """Whether each value head passes an RMSNorm without a gain."""
    global_attention: GlobalAttention | None = None
    linear_attention: LinearAttention | None = None

    position_embedding_type: Literal["rope", "learned_absolute", "none"] = "rope"
    rotary_percent: Annotated[float, Field(gt=0, le=1)] = 1.0
    rotary_interleaved: bool = False
    rotary_base_local: Positive | None = None
    """If it is set, the layers with a window have this base, and no `rope_scaling`."""

    init_method: InitMethod = "normal"
    output_layer_init_method: InitMethod | None = None
    embedding_init_method: InitMethod | None = None
    embedding_init_method_std: Positive | None = None

    num_moe_experts: Pieces | None = None
    moe_ffn_hidden_size: Size | None = None
    moe_shared_expert_intermediate_size: Size | None = None
    moe_normalizes_branches: bool = False
    """Whether the router, the routed experts and the shared expert each have their own norms, as in Gemma 4."""
    moe_layer_freq: Count | tuple[Literal[0, 1], ...] = 1
    moe_router_topk: Pieces = 2
    moe_router_score_function: Literal["softmax", "sigmoid"] = "softmax"
    moe_router_pre_softmax: bool = False
    add_router_bias: bool = False
    """A bias of the router's logits, which learns by its gradient. `moe_router_enable_expert_bias` is another."""
    moe_router_load_balancing_type: Literal["aux_loss", "seq_aux_loss", "none"] = "aux_loss"
    moe_aux_loss_coeff: NonNegative = 0.0
    moe_z_loss_coeff: NonNegative = 0.0
    moe_expert_capacity_factor: Positive | None = None
    moe_pad_expert_input_to_capacity: bool = False
    moe_token_drop_policy: Literal["probs", "position"] = "probs"

    multi_latent_attention: bool = False
    q_lora_rank: Size | None = None
    kv_lora_rank: Size = 512
    qk_head_dim: Pieces = 128
    qk_pos_emb_head_dim: Pieces = 64
    v_head_dim: Pieces = 128
    latent_layernorm_epsilon: Positive | None = None

    mtp_num_layers: Annotated[CountOrZero, Field(le=64)] = 0
    mtp_loss_scaling_factor: NonNegative = 0.1

    heterogeneous_layers: tuple[LayerOverride, ...] = ()
    layer_spec: str | None = None
    """The import path of a function that maps a layer's `ModuleSpec` and its index to the spec to use."""
    layer_spec_arguments: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of that function."""
    other_fields: dict[str, Any] = field(default_factory=dict)
    """Further fields of Megatron's `TransformerConfig`."""

    transformers: TransformersModel | None = None
    """Set for a model that runs through the layers of `transformers`. Few of the fields above then apply."""
    config_hash: str | None = None
    """Identifies such a model."""

    @property
    def stream_size(self) -> int:
        """The number of a token's values that pass from one layer to the next."""
        return math.prod(self.transformers.stream_shape) if self.transformers else self.hidden_size

    @property
    def head_size(self) -> int:
        """The number of channels in a query or key head."""
        return self.qk_head_dim + self.qk_pos_emb_head_dim if self.multi_latent_attention else self.kv_channels

    @property
    def rotary_size(self) -> int:
        """The number of a head's channels that RoPE rotates."""
        if self.position_embedding_type != "rope":
            return 0
        return self.qk_pos_emb_head_dim if self.multi_latent_attention else int(self.kv_channels * self.rotary_percent)

    @property
    def has_swiglu(self) -> bool:
        return self.gated_linear_unit and self.activation_func == "silu"

    @property
    def has_dropout(self) -> bool:
        if self.transformers:
            return self.transformers.is_random
        return bool(self.hidden_dropout or self.attention_dropout or self.embedding_dropout)

    @property
    def decodes(self) -> bool:
        """Whether generation may keep a cache. A user's layer may need earlier positions, of which that has nothing."""
        return self.transformers.decodes if self.transformers else not self.has_users_layers

    @property
    def has_users_layers(self) -> bool:
        """Whether its layers come from code of which nothing is known, such as which positions it looks at."""
        return self.layer_spec is not None and not self.layer_spec.startswith("framework.")

    def of_layer(self, layer: int) -> "Architecture":
        """The architecture with one layer's overrides applied. MTP layers follow the last, and are like it."""
        layer = min(layer, self.num_layers - 1)
        if self.transformers:
            own = replace(self.transformers, layers=self.transformers.layers[layer : layer + 1])
            return replace(self, transformers=own, num_attention_heads=0, ffn_hidden_size=0)
        frequency = self.moe_layer_freq
        changes: dict[str, Any] = {}
        for override in self.heterogeneous_layers:
            if layer in override.layers:
                changes |= {key: size for key, size in vars(override).items() if key != "layers" and size is not None}
        if self.linear_attention:
            is_full = layer in self.linear_attention.full_attention_layers
            changes |= {"linear_attention": None} if is_full else {"num_attention_heads": 0}
        sparse = layer % frequency == 0 if isinstance(frequency, int) else frequency[layer]
        if self.num_moe_experts and (not sparse or "ffn_hidden_size" in changes):
            changes |= {"num_moe_experts": None, "moe_ffn_hidden_size": None}
        if self.sliding_window_layers and not self.sliding_window_layers[layer]:
            changes["sliding_window"] = None
            if heads := self.global_attention:
                changes |= {"kv_channels": heads.kv_channels, "num_query_groups": heads.num_query_groups}
        elif self.sliding_window:
            changes["global_attention"] = None
            if self.rotary_base_local:
                changes |= {"rotary_base": self.rotary_base_local, "rope_scaling": None}
        return replace(self, **changes) if changes else self

    def to_dict(self) -> dict[str, Any]:
        """The fields that identify the model. What was found out by running it may differ on another machine."""
        return asdict(replace(self, transformers=None))

    def non_default_fields(self) -> dict[str, Any]:
        defaults: dict[str, Any] = {spec.name: spec.default for spec in fields(self) if spec.default is not MISSING}
        defaults |= {"other_fields": {}, "layer_spec_arguments": {}}
        return {name: getattr(self, name) for name, default in defaults.items() if getattr(self, name) != default}


@dataclass(frozen=True)
class StageLayers:
    """The layers that one pipeline stage holds, and whether it has the embedding and the output head."""

    layers: range
    has_embedding: bool
    has_head: bool

    def holds(self, parameter: str) -> bool:
        """Whether this stage holds the parameter with this global name."""
        if (layer := layer_of(parameter)) is not None:
            return layer in self.layers
        return self.has_embedding if parameter.startswith("embedding.") else self.has_head

    def __str__(self) -> str:
        parts = ["embedding"] if self.has_embedding else []
        if len(self.layers) > 1:
            parts.append(f"layers {self.layers[0]}-{self.layers[-1]}")
        elif self.layers:
            parts.append(f"layer {self.layers[0]}")
        if self.has_head:
            parts.append("head")
        return ", ".join(parts)


def of_word_embedding(parameter: str) -> bool:
    """Whether the parameter with this global name is the embedding, or those of its rows that train apart."""
    return parameter.startswith(EMBEDDING.removesuffix("weight"))


def layer_of(parameter: str) -> int | None:
    """The index of the decoder layer that holds the parameter with this global name, if one does."""
    return int(parameter.split(".")[2]) if parameter.startswith("decoder.layers.") else None
