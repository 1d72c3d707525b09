"""A model's shape, and the arithmetic that follows from it."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, with_config

from framework.settings import Count, Positive

Dropout = Annotated[float, Field(ge=0, lt=1)]

EMBEDDING = "embedding.word_embeddings.weight"
HEAD = "output_layer.weight"
FINAL_NORM = "decoder.final_layernorm.weight"
HEAD_NORMS = "q_layernorm", "k_layernorm"
"""Modules whose one weight serves all attention heads."""


@dataclass(frozen=True)
class RopeScaling:
    """Stretches the rotary wavelengths. The fields are named as in a Hugging Face config."""

    rope_type: Literal["linear", "llama3", "yarn"]
    factor: Positive
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Count = 8192
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive | None = None

    def in_use(self) -> dict[str, Any]:
        own = {
            "linear": (),
            "llama3": ("original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
            "yarn": ("original_max_position_embeddings", "beta_fast", "beta_slow", "truncate", "attention_factor"),
        }
        return {name: getattr(self, name) for name in ("rope_type", "factor", *own[self.rope_type])}


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Architecture:
    """A decoder with RMSNorm, rotary positions and SwiGLU. The fields are named as in megatron-core."""

    num_layers: Count
    hidden_size: Count
    ffn_hidden_size: Count
    num_attention_heads: Count
    num_query_groups: Count
    kv_channels: Count
    vocab_size: Count
    max_sequence_length: Count
    share_embeddings_and_output_weights: bool
    layernorm_epsilon: Positive
    init_method_std: Positive
    rotary_base: Positive
    rope_scaling: RopeScaling | None
    padding_idx: int | None = None
    """As in `transformers`, looking this token up gives its row of the embedding no gradient."""
    hidden_dropout: Dropout = 0.0
    attention_dropout: Dropout = 0.0
    add_qkv_bias: bool = False
    qk_layernorm: bool = False

    def contradiction(self) -> str | None:
        if self.num_attention_heads % self.num_query_groups:
            return (
                f"num_attention_heads={self.num_attention_heads} is no multiple of "
                f"num_query_groups={self.num_query_groups}"
            )
        return f"kv_channels={self.kv_channels} must be even" if self.kv_channels % 2 else None

    @property
    def query_size(self) -> int:
        return self.num_attention_heads * self.kv_channels

    @property
    def qkv_size(self) -> int:
        return self.query_size + 2 * self.num_query_groups * self.kv_channels

    def shape(self, parameter: str) -> tuple[int, ...]:
        """Of the parameter with this global name."""
        if parameter in (EMBEDDING, HEAD):
            return self.vocab_size, self.hidden_size
        *_, module, attribute = parameter.split(".")
        if module in HEAD_NORMS:
            return (self.kv_channels,)
        shape = self._matrices.get(module, (self.hidden_size,))
        return shape[:1] if attribute == "bias" else shape

    @property
    def _matrices(self) -> dict[str, tuple[int, int]]:
        return {
            "linear_qkv": (self.qkv_size, self.hidden_size),
            "linear_proj": (self.hidden_size, self.query_size),
            "linear_fc1": (2 * self.ffn_hidden_size, self.hidden_size),
            "linear_fc2": (self.hidden_size, self.ffn_hidden_size),
        }

    @property
    def layer_parameters(self) -> int:
        vectors = 2 * self.hidden_size + self.add_qkv_bias * self.qkv_size + self.qk_layernorm * 2 * self.kv_channels
        return sum(rows * columns for rows, columns in self._matrices.values()) + vectors

    @property
    def embedding_parameters(self) -> int:
        return self.vocab_size * self.hidden_size

    def layer_flops(self, sample_tokens: float) -> float:
        """Of one layer's forward pass, for each token of a sample of this length."""
        return 2 * self.layer_parameters + 2 * self.query_size * sample_tokens

    @property
    def head_flops(self) -> float:
        """Of the head's forward pass, for each supervised token."""
        return 2 * self.embedding_parameters

    @property
    def layer_activations(self) -> int:
        """The numbers that one layer keeps for its backward pass, for each token."""
        return 6 * self.hidden_size + self.qkv_size + 2 * self.query_size + 5 * self.ffn_hidden_size


@dataclass(frozen=True)
class StageLayers:
    """The part of the model that one stage holds."""

    layers: range
    has_embedding: bool
    has_head: bool

    def holds(self, parameter: str) -> bool:
        """Whether the parameter with this global name belongs here."""
        if parameter.startswith("decoder.layers."):
            return int(parameter.split(".")[2]) in self.layers
        return self.has_embedding if parameter == EMBEDDING else self.has_head

    def __str__(self) -> str:
        span = f"{self.layers.start}" + (f"-{self.layers[-1]}" if len(self.layers) > 1 else "")
        parts: list[Any] = [
            self.has_embedding and "embedding",
            self.layers and f"layer{'s' * (len(self.layers) > 1)} {span}",
            self.has_head and "head",
        ]
        return ", ".join(filter(None, parts))
