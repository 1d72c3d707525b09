"""The supported Hugging Face model families, with the mapping of their configs and tensor names in both directions."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from framework.components import checked
from framework.errors import UserError
from framework.model.spec.architecture import EMBEDDING, FINAL_NORM, HEAD, TRAINING_ONLY, Architecture, RopeScaling
from framework.model.spec.parameter_index import EXPERTS, ParameterSpec
from framework.settings import Count

_OUTSIDE_LAYERS = {EMBEDDING: "model.embed_tokens.weight", FINAL_NORM: "model.norm.weight", HEAD: "lm_head.weight"}
_MODULE_NAMES = {
    "decoder.layers": "model.layers",
    "self_attention": "self_attn",
    "q_layernorm": "q_norm",
    "k_layernorm": "k_norm",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "router": "gate",
    EXPERTS: "mlp.experts",
}
_FAMILY_INDEPENDENT = re.compile("|".join([*TRAINING_ONLY, "padding_idx", "rope_scaling", ".*init_method.*"]))


def tensor_names(parameter: str, spec: ParameterSpec) -> list[str]:
    """The Hugging Face tensor names of the parameter with this global name, which are the same in all families."""
    if parameter in _OUTSIDE_LAYERS:
        return [_OUTSIDE_LAYERS[parameter]]
    for ours, theirs in _MODULE_NAMES.items():
        parameter = parameter.replace(ours, theirs)
    block, module, attribute = parameter.rsplit(".", 2)
    return [f"{block}.{projection}.{attribute}" for projection in spec.projections or [module]]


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
    """A Hugging Face `model_type`, and the conversion between its config.json and an `Architecture`."""

    model_type: str
    class_name: str
    fields: Mapping[str, str]
    """Maps each field of `Architecture` to its key in config.json."""
    defaults: Mapping[str, Any]
    """The values that `transformers` assumes for keys that config.json leaves out."""
    fixed_fields: Mapping[str, bool] = field(default_factory=dict)
    """The fields of `Architecture` that the family always sets, and has no config key for."""
    window: Callable[[Mapping[str, Any]], int | None] = _no_window
    """Returns the size of the sliding window, if a layer of this config uses one."""
    extra_config: Mapping[str, Any] = field(default_factory=dict)
    """Keys that an export must write, because their defaults describe a different model."""
    heads_divide_width: bool = False
    """Whether `transformers` requires the head count to divide the hidden size, even if `head_dim` is given."""

    def supports(self, architecture: Architecture) -> bool:
        """Whether this family's config can describe the architecture."""
        changed = architecture.non_default_fields()
        fixed = [name for name in changed.keys() - self._configurable if not _FAMILY_INDEPENDENT.fullmatch(name)]
        uneven = self.heads_divide_width and architecture.hidden_size % architecture.num_attention_heads
        return not uneven and {name: changed[name] for name in fixed} == self.fixed_fields

    @property
    def _configurable(self) -> set[str]:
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
            **self.extra_config,
            "pad_token_id": architecture.padding_idx,
            "rope_theta": architecture.rotary_base,
            "rope_scaling": architecture.rope_scaling and architecture.rope_scaling.to_hf(),
        }

    def _read_fields(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {name: config[key] for name, key in self.fields.items()} | dict(self.fixed_fields)


class _MoeFamily(Family):
    """A `Family` that also converts the keys of Qwen's MoE config that do not map one to one."""

    @property
    def _configurable(self) -> set[str]:
        return {*self.fields, "moe_layer_freq", "moe_router_pre_softmax"}

    def write_config(self, architecture: Architecture) -> dict[str, Any]:
        dense = [n for n in range(architecture.num_layers) if not architecture.of_layer(n).num_moe_experts]
        own = {"mlp_only_layers": dense, "norm_topk_prob": not architecture.moe_router_pre_softmax}
        return super().write_config(architecture) | own

    def _read_fields(self, config: Mapping[str, Any]) -> dict[str, Any]:
        config = {**config, "num_experts": config.get("num_local_experts", config["num_experts"])}
        dense, every = config["mlp_only_layers"], config["decoder_sparse_step"]
        sparse = [int(n not in dense and (n + 1) % every == 0) for n in range(config["num_hidden_layers"])]
        # `transformers` has one loss for all layers, whose minimum is top-k. Ours is per layer, with a minimum of 1.
        coefficient = config["router_aux_loss_coef"] * config["num_experts_per_tok"] / max(1, sum(sparse))
        return super()._read_fields(config) | {
            "moe_layer_freq": sparse,
            "moe_router_pre_softmax": not config["norm_topk_prob"],
            "moe_aux_loss_coeff": coefficient * config["output_router_logits"],
        }


def _read_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Reads the RoPE settings: `rope_parameters` since transformers 5, and `rope_theta` and `rope_scaling` before."""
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
    if (fraction := rope.pop("partial_rotary_factor", config.get("partial_rotary_factor", 1))) != 1:
        raise UserError(f"it has partial_rotary_factor={fraction}, which these families do not implement.")
    if unknown := sorted(rope.keys() - RopeScaling.__annotations__.keys()):
        raise UserError(f"its rotary scaling has {' and '.join(unknown)}, which Horseshoe does not implement.")
    # Dynamic scaling only applies beyond max_position_embeddings, and no sample is longer than that.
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
"""The config keys of which only one value is supported."""

MISTRAL = Family(
    model_type="mistral",
    class_name="MistralForCausalLM",
    fields=_FIELDS,
    defaults={**_DEFAULTS, "max_position_embeddings": 131072, "num_key_value_heads": 8},
    window=_mistral_window,
    extra_config={"sliding_window": None},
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
    fixed_fields={"add_qkv_bias": True},
    window=_qwen_window,
)
QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    class_name="Qwen3ForCausalLM",
    fields={**QWEN2.fields, "add_bias_linear": "attention_bias"},
    defaults={**QWEN2.defaults, "head_dim": 128, "attention_bias": False},
    fixed_fields={"qk_layernorm": True},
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
    fixed_fields=QWEN3.fixed_fields,
    window=_qwen_moe_window,
)

FAMILIES = {family.model_type: family for family in (LLAMA, MISTRAL, QWEN2, QWEN3, QWEN3_MOE)}
