"""How each Hugging Face model family maps to ours. One table serves both directions."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from framework.components import checked
from framework.errors import UserError
from framework.model.architecture import EMBEDDING, FINAL_NORM, HEAD, Architecture

_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")


def _no_window(config: Mapping[str, Any]) -> int | None:
    return None


def _mistral_window(config: Mapping[str, Any]) -> int | None:
    return config.get("sliding_window", 4096)


def _qwen_window(config: Mapping[str, Any]) -> int | None:
    slides = config["num_hidden_layers"] > config.get("max_window_layers", 28)
    if kinds := config.get("layer_types"):
        slides = "sliding_attention" in kinds
    return config.get("sliding_window", 4096) if slides and config.get("use_sliding_window") else None


@dataclass(frozen=True)
class Family:
    model_type: str
    class_name: str
    fields: Mapping[str, str]
    """From a field of `Architecture` to its key in config.json."""
    defaults: Mapping[str, Any]
    """What `transformers` assumes for keys that config.json leaves out."""
    required: Mapping[str, Any]
    """Keys of which we implement just this one value."""
    layer_weights: Mapping[str, tuple[str, ...]]
    """From a parameter of one of our layers to the Hugging Face tensors that it is made of."""
    traits: Mapping[str, bool] = field(default_factory=dict)
    """Fields of `Architecture` that the family's config has no key for."""
    window: Callable[[Mapping[str, Any]], int | None] = _no_window
    """From its config: the most tokens that some layer looks back over."""

    def tensor_names(self, parameter: str) -> tuple[str, ...]:
        """The Hugging Face tensors of the parameter with this global name."""
        if match := _LAYER.fullmatch(parameter):
            return tuple(f"model.layers.{match[1]}.{name}" for name in self.layer_weights[match[2]])
        ends = {EMBEDDING: "model.embed_tokens.weight", FINAL_NORM: "model.norm.weight", HEAD: "lm_head.weight"}
        return (ends[parameter],)

    def parameter_names(self, architecture: Architecture) -> list[str]:
        """The global name of every logical parameter, in model order."""
        layers = range(architecture.num_layers)
        names = [f"decoder.layers.{layer}.{name}" for layer in layers for name in self.layer_weights]
        head = [] if architecture.share_embeddings_and_output_weights else [HEAD]
        return [EMBEDDING, *names, FINAL_NORM, *head]

    def read_config(self, config: Mapping[str, Any]) -> Architecture:
        for key, value in self.required.items():
            if config.get(key, value) != value:
                raise UserError(f"it has {key}={config[key]}, and Horseshoe implements only {key}={value}.")
        given = {**self.defaults, **{key: value for key, value in config.items() if value is not None}}
        try:
            given.setdefault("num_key_value_heads", given["num_attention_heads"])
            given.setdefault("head_dim", given["hidden_size"] // given["num_attention_heads"])
            fields = {name: given[key] for name, key in self.fields.items()} | dict(self.traits)
        except KeyError as error:
            raise UserError(f"its config.json lacks {error.args[0]}.") from None
        fields["padding_idx"] = given.get("pad_token_id")
        return checked(Architecture, fields | _read_rope(given), "config.json")

    def write_config(self, architecture: Architecture) -> dict[str, Any]:
        return {
            "model_type": self.model_type,
            "architectures": [self.class_name],
            **{key: getattr(architecture, name) for name, key in self.fields.items()},
            "pad_token_id": architecture.padding_idx,
            "rope_theta": architecture.rotary_base,
            "rope_scaling": architecture.rope_scaling and architecture.rope_scaling.in_use(),
        }


def _read_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5 keeps all of it under `rope_parameters`; earlier versions spread it over two keys."""
    rope = dict(config.get("rope_parameters") or config.get("rope_scaling") or {})
    base = rope.pop("rope_theta", config["rope_theta"])
    kind = rope.setdefault("rope_type", rope.pop("type", "default"))
    if kind not in ("default", "dynamic", "linear", "llama3", "yarn"):
        raise UserError(f"it has rope_type={kind}, and Horseshoe implements default, dynamic, linear, llama3 and yarn.")
    rope = {key: value for key, value in rope.items() if value is not None}
    rope.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    if (share := rope.pop("partial_rotary_factor", config.get("partial_rotary_factor", 1))) != 1:
        raise UserError(f"it has partial_rotary_factor={share}, and Horseshoe rotates whole heads only.")
    # Dynamic scaling sets in beyond max_position_embeddings, and no sample is longer than that.
    return {"rotary_base": base, "rope_scaling": None if kind in ("default", "dynamic") else rope}


LLAMA = Family(
    model_type="llama",
    class_name="LlamaForCausalLM",
    fields={
        "num_layers": "num_hidden_layers",
        "hidden_size": "hidden_size",
        "ffn_hidden_size": "intermediate_size",
        "num_attention_heads": "num_attention_heads",
        "num_query_groups": "num_key_value_heads",
        "kv_channels": "head_dim",
        "vocab_size": "vocab_size",
        "max_sequence_length": "max_position_embeddings",
        "share_embeddings_and_output_weights": "tie_word_embeddings",
        "layernorm_epsilon": "rms_norm_eps",
        "init_method_std": "initializer_range",
        "attention_dropout": "attention_dropout",
    },
    defaults={
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
        "initializer_range": 0.02,
        "attention_dropout": 0.0,
        "rope_theta": 10000.0,
    },
    required={
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "quantization_config": None,
    },
    layer_weights={
        "input_layernorm.weight": ("input_layernorm.weight",),
        "self_attention.linear_qkv.weight": tuple(f"self_attn.{x}_proj.weight" for x in "qkv"),
        "self_attention.linear_proj.weight": ("self_attn.o_proj.weight",),
        "pre_mlp_layernorm.weight": ("post_attention_layernorm.weight",),
        "mlp.linear_fc1.weight": ("mlp.gate_proj.weight", "mlp.up_proj.weight"),
        "mlp.linear_fc2.weight": ("mlp.down_proj.weight",),
    },
)

MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    class_name="MistralForCausalLM",
    defaults={**LLAMA.defaults, "max_position_embeddings": 131072, "num_key_value_heads": 8},
    window=_mistral_window,
)
QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    class_name="Qwen2ForCausalLM",
    defaults={**LLAMA.defaults, "max_position_embeddings": 32768},
    required={"hidden_act": "silu", "quantization_config": None},
    layer_weights={
        **LLAMA.layer_weights,
        "self_attention.linear_qkv.bias": tuple(f"self_attn.{x}_proj.bias" for x in "qkv"),
    },
    traits={"add_qkv_bias": True},
    window=_qwen_window,
)
QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    class_name="Qwen3ForCausalLM",
    defaults={**QWEN2.defaults, "head_dim": 128},
    required={**QWEN2.required, "attention_bias": False},
    layer_weights={
        **LLAMA.layer_weights,
        **{f"self_attention.{x}_layernorm.weight": (f"self_attn.{x}_norm.weight",) for x in "qk"},
    },
    traits={"qk_layernorm": True},
)

FAMILIES = {family.model_type: family for family in (LLAMA, MISTRAL, QWEN2, QWEN3)}
