"""How each Hugging Face model family maps to ours. One table serves both directions."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from framework.components import checked
from framework.errors import UserError
from framework.model.spec.architecture import EMBEDDING, FINAL_NORM, HEAD, TRAINING_ONLY, Architecture, RopeScaling
from framework.model.spec.parameter_index import EXPERTS, ParameterSpec
from framework.settings import Count

_ENDS = {EMBEDDING: "model.embed_tokens.weight", FINAL_NORM: "model.norm.weight", HEAD: "lm_head.weight"}
_WORDS = {
    "decoder.layers": "model.layers",
    "self_attention": "self_attn",
    "q_layernorm": "q_norm",
    "k_layernorm": "k_norm",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "router": "gate",
    EXPERTS: "mlp.experts",
}
_OF_ANY_FAMILY = re.compile("|".join([*TRAINING_ONLY, "padding_idx", "rope_scaling", ".*init_method.*"]))


def tensor_names(parameter: str, weight: ParameterSpec) -> list[str]:
    """The Hugging Face tensors of the parameter with this global name. All our families name them alike."""
    if parameter in _ENDS:
        return [_ENDS[parameter]]
    for ours, theirs in _WORDS.items():
        parameter = parameter.replace(ours, theirs)
    block, module, attribute = parameter.rsplit(".", 2)
    return [f"{block}.{part}.{attribute}" for part in weight.parts or [module]]


def _no_window(config: Mapping[str, Any]) -> int | None:
    return None


def _mistral_window(config: Mapping[str, Any]) -> int | None:
    return config.get("sliding_window", 4096)


def _qwen_window(config: Mapping[str, Any]) -> int | None:
    slides = config["num_hidden_layers"] > config.get("max_window_layers", 28)
    if kinds := config.get("layer_types"):
        slides = "sliding_attention" in kinds
    return config.get("sliding_window", 4096) if slides and config.get("use_sliding_window") else None


def _qwen_moe_window(config: Mapping[str, Any]) -> int | None:
    return config.get("sliding_window", 4096) if config.get("use_sliding_window") else None


@dataclass(frozen=True)
class Family:
    model_type: str
    class_name: str
    fields: Mapping[str, str]
    """From a field of `Architecture` to its key in config.json."""
    defaults: Mapping[str, Any]
    """What `transformers` assumes for keys that config.json leaves out."""
    traits: Mapping[str, bool] = field(default_factory=dict)
    """Fields of `Architecture` that the family's config has no key for."""
    window: Callable[[Mapping[str, Any]], int | None] = _no_window
    """From its config: the most tokens that some layer looks back over."""
    written: Mapping[str, Any] = field(default_factory=dict)
    """Keys whose default would describe another model than ours."""
    heads_divide_width: bool = False
    """Whether `transformers` insists on that, although the size of a head is given."""

    def has(self, architecture: Architecture) -> bool:
        """Whether its config can describe what this architecture computes."""
        unusual = {name: value for name, value in architecture.unusual().items() if not _OF_ANY_FAMILY.fullmatch(name)}
        uneven = self.heads_divide_width and architecture.hidden_size % architecture.num_attention_heads
        return not uneven and {name: unusual[name] for name in unusual.keys() - self._variable} == self.traits

    @property
    def _variable(self) -> set[str]:
        return set(self.fields)

    def read_config(self, config: Mapping[str, Any]) -> Architecture:
        for key, value in _REQUIRED.items():
            if config.get(key, value) != value:
                raise UserError(f"it has {key}={config[key]}, and Horseshoe implements only {key}={value}.")
        given = {**self.defaults, **{key: value for key, value in config.items() if value is not None}}
        try:
            width, heads = (
                checked(Count, given[key], f"config.json.{key}") for key in ("hidden_size", "num_attention_heads")
            )
            given.setdefault("num_key_value_heads", heads)
            given.setdefault("head_dim", width // heads)
            fields = self._read_fields(given)
        except KeyError as error:
            raise UserError(f"its config.json lacks {error.args[0]}.") from None
        fields["padding_idx"] = given.get("pad_token_id")
        return checked(Architecture, fields | _read_rope(given), "config.json")

    def write_config(self, architecture: Architecture) -> dict[str, Any]:
        return {
            "model_type": self.model_type,
            "architectures": [self.class_name],
            **{key: getattr(architecture, name) for name, key in self.fields.items()},
            **self.written,
            "pad_token_id": architecture.padding_idx,
            "rope_theta": architecture.rotary_base,
            "rope_scaling": architecture.rope_scaling and architecture.rope_scaling.in_use(),
        }

    def _read_fields(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {name: config[key] for name, key in self.fields.items()} | dict(self.traits)


class _MoeFamily(Family):
    """For the keys of Qwen's MoE that do not map one to one."""

    @property
    def _variable(self) -> set[str]:
        return {*self.fields, "moe_layer_freq", "moe_router_pre_softmax"}

    def write_config(self, architecture: Architecture) -> dict[str, Any]:
        dense = [n for n in range(architecture.num_layers) if not architecture.of_layer(n).num_moe_experts]
        own = {"mlp_only_layers": dense, "norm_topk_prob": not architecture.moe_router_pre_softmax}
        return super().write_config(architecture) | own

    def _read_fields(self, config: Mapping[str, Any]) -> dict[str, Any]:
        config = {**config, "num_experts": config.get("num_local_experts", config["num_experts"])}
        dense, every = config["mlp_only_layers"], config["decoder_sparse_step"]
        sparse = [int(n not in dense and (n + 1) % every == 0) for n in range(config["num_hidden_layers"])]
        # `transformers` weighs one loss for all layers, which is top-k at its least. Ours is 1 for each layer.
        coefficient = config["router_aux_loss_coef"] * config["num_experts_per_tok"] / max(1, sum(sparse))
        return super()._read_fields(config) | {
            "moe_layer_freq": sparse,
            "moe_router_pre_softmax": not config["norm_topk_prob"],
            "moe_aux_loss_coeff": coefficient * config["output_router_logits"],
        }


def _read_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5 keeps all of it under `rope_parameters`; earlier versions spread it over two keys."""
    rope = dict(config.get("rope_parameters") or config.get("rope_scaling") or {})
    if (config.get("rope_scaling") or rope) != rope:
        raise UserError("it has both rope_parameters and rope_scaling, and they differ. Put it all in rope_parameters.")
    base = rope.pop("rope_theta", config["rope_theta"])
    kind = rope.setdefault("rope_type", rope.pop("type", "default"))
    if kind not in (kinds := ("default", "dynamic", "linear", "llama3", "yarn", "longrope")):
        raise UserError(f"it has rope_type={kind}, and Horseshoe implements {', '.join(kinds)}.")
    rope = {key: value for key, value in rope.items() if value is not None}
    length = "original_max_position_embeddings"
    rope[length] = config.get(length, rope.get(length, config["max_position_embeddings"]))
    if kind == "longrope":
        rope.setdefault("factor", config["max_position_embeddings"] / rope[length])
    if (share := rope.pop("partial_rotary_factor", config.get("partial_rotary_factor", 1))) != 1:
        raise UserError(f"it has partial_rotary_factor={share}, which these families do not implement.")
    if unknown := sorted(rope.keys() - RopeScaling.__annotations__.keys()):
        raise UserError(f"its rotary scaling has {' and '.join(unknown)}, which Horseshoe does not implement.")
    # Dynamic scaling sets in beyond max_position_embeddings, and no sample is longer than that.
    return {"rotary_base": base, "rope_scaling": None if kind in ("default", "dynamic") else rope}


_DEFAULTS = {
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
    "initializer_range": 0.02,
    "attention_dropout": 0.0,
    "rope_theta": 10000.0,
}
_FIELDS = {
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
}
_REQUIRED = {"hidden_act": "silu", "quantization_config": None}
"""Keys of which we implement just this one value."""

MISTRAL = Family(
    model_type="mistral",
    class_name="MistralForCausalLM",
    fields=_FIELDS,
    defaults={**_DEFAULTS, "max_position_embeddings": 131072, "num_key_value_heads": 8},
    window=_mistral_window,
    written={"sliding_window": None},
)
LLAMA = Family(
    model_type="llama",
    class_name="LlamaForCausalLM",
    fields={**_FIELDS, "add_bias_linear": "attention_bias", "add_mlp_bias": "mlp_bias"},
    defaults={**_DEFAULTS, "max_position_embeddings": 2048, "attention_bias": False, "mlp_bias": False},
    heads_divide_width=True,
)
QWEN2 = Family(
    model_type="qwen2",
    class_name="Qwen2ForCausalLM",
    fields=_FIELDS,
    defaults={**_DEFAULTS, "max_position_embeddings": 32768},
    traits={"add_qkv_bias": True},
    window=_qwen_window,
)
QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    class_name="Qwen3ForCausalLM",
    fields={**QWEN2.fields, "add_bias_linear": "attention_bias"},
    defaults={**QWEN2.defaults, "head_dim": 128, "attention_bias": False},
    traits={"qk_layernorm": True},
)
QWEN3_MOE = _MoeFamily(
    model_type="qwen3_moe",
    class_name="Qwen3MoeForCausalLM",
    fields={
        **QWEN3.fields,
        "num_moe_experts": "num_experts",
        "moe_ffn_hidden_size": "moe_intermediate_size",
        "moe_router_topk": "num_experts_per_tok",
    },
    defaults={
        **QWEN2.defaults,
        **{"attention_bias": False, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8},
        **{"mlp_only_layers": [], "decoder_sparse_step": 1, "norm_topk_prob": False},
        **{"output_router_logits": False, "router_aux_loss_coef": 0.001},
    },
    traits=QWEN3.traits,
    window=_qwen_moe_window,
)

FAMILIES = {family.model_type: family for family in (LLAMA, MISTRAL, QWEN2, QWEN3, QWEN3_MOE)}
