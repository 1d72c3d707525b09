"""The base class of a model family, which maps a Hugging Face config and its tensors' names to ours."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from framework.config.components import checked
from framework.config.settings import Count
from framework.errors import UserError
from framework.model.hf.rope import read_rope, rope_parameters
from framework.model.spec.architecture import Architecture
from framework.model.spec.blocks.experts import expert_of
from framework.model.spec.parameter_index import ParameterIndex
from framework.model.spec.tensor_names import fused_experts_name, renamed
from framework.model.spec.validation import parse_architecture

Config = dict[str, Any]

_DEFAULTS = {
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
    "initializer_range": 0.02,
    "rope_theta": 10000.0,
}
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "relu2": "squared_relu",
}


@dataclass(frozen=True)
class StoredTensor:
    """Where and how a Hugging Face file holds a parameter, or one projection of it."""

    name: str
    expert: int | None = None
    """Its index on the first axis, in a tensor of all a layer's experts."""
    transposed: bool = False
    interleaved: bool = False
    """Whether the rows of gate and up alternate."""


class ModelFamily:
    """Describes the models of one Hugging Face `model_type`, given a model's config.json.

    The base class describes a Llama without biases. A subclass says what differs.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    """What `transformers` assumes for missing keys. Asking `AutoConfig` would import torch, which takes seconds."""
    required: ClassVar[Mapping[str, Any]] = {}
    """The keys of which only one value is implemented. A shipped family leaves other configs to `transformers`."""
    module_names: Mapping[str, str] = {}
    """Maps parts of Llama's tensor names to this family's. Projections that get one name are concatenated."""
    saved_names: ClassVar[Mapping[str, str]] = {}
    """Maps parts of those names to the ones in published files, where `transformers` renames them on loading."""
    ignored_tensors: Sequence[str] = ()
    """Patterns of the tensors that files may hold and that the model does not need."""
    transposes: ClassVar[bool] = False
    """Whether the layers' matrices are stored as inputs x outputs."""
    fuses_experts: ClassVar[bool] = False
    """Whether a layer's experts are always stored together: experts x inputs x outputs, gate and up alternating."""
    rotates_partly: ClassVar[bool] = False
    """Whether it honors `partial_rotary_factor`."""
    activation_key: ClassVar[str] = "hidden_act"

    def __init__(self, config: Config) -> None:
        self.config = {**_DEFAULTS, **self.defaults, **config}
        self.warnings: list[str] = []

    def architecture(self) -> dict[str, Any]:
        """Returns the model's shape, in the keys of `model.architecture`."""
        config = self.config
        width, heads = (checked(Count, config[k], f"config.json.{k}") for k in ("hidden_size", "num_attention_heads"))
        return {
            "num_layers": config["num_hidden_layers"],
            "hidden_size": width,
            "ffn_hidden_size": config["intermediate_size"],
            "num_attention_heads": heads,
            "num_query_groups": config.get("num_key_value_heads") or heads,
            "kv_channels": config.get("head_dim") or width // heads,
            "vocab_size": config["vocab_size"],
            "max_sequence_length": config["max_position_embeddings"],
            "share_embeddings_and_output_weights": bool(config["tie_word_embeddings"]),
            "padding_idx": config.get("pad_token_id"),
            "layernorm_epsilon": config["rms_norm_eps"],
            "activation_func": self.activation(),
            "add_mlp_bias": False,
            "init_method_std": config["initializer_range"],
            "attention_dropout": config.get("attention_dropout"),
            **read_rope(self.rope_parameters(), config, self.rotates_partly, self.warnings),
        }

    def activation(self) -> str:
        name = self.config[self.activation_key]
        if name not in _ACTIVATIONS:
            raise UserError(f"it has {self.activation_key}={name}, and Horseshoe implements {', '.join(_ACTIVATIONS)}.")
        return _ACTIVATIONS[name]

    def rope_parameters(self) -> dict[str, Any]:
        """Returns the config's RoPE settings. A family overrides it if it spells them in its own way."""
        return rope_parameters(self.config)

    def windows(self, size: int | None, slides: Sequence[bool] | None = None) -> dict[str, Any]:
        """Returns the fields for a sliding window.

        Without `slides`, every layer has the window. Otherwise the config's `layer_types` says which layers do, and
        `slides` is the default for a config that lacks that key.
        """
        if slides is None:
            slides = [True]
        elif kinds := self.config.get("layer_types"):
            if unknown := set(kinds) - {"sliding_attention", "full_attention"}:
                raise UserError(f"its layer_types have {min(unknown)}, which Horseshoe does not implement.")
            slides = [kind == "sliding_attention" for kind in kinds]
        if not size or not any(slides):
            return {}
        return {"sliding_window": size, "sliding_window_layers": None if all(slides) else list(map(int, slides))}

    def auxiliary_loss(self, sparse_layers: int) -> dict[str, Any]:
        """Returns the field for the load-balancing loss, which `output_router_logits` turns on."""
        config = self.config
        # `transformers` has one loss for all layers, whose minimum is top-k. Ours is per layer, with a minimum of 1.
        coefficient = config.get("router_aux_loss_coef", 0.001) * config["num_experts_per_tok"] / max(1, sparse_layers)
        return {"moe_aux_loss_coeff": coefficient if config.get("output_router_logits") else 0.0}

    def exported_config(self, config: Config) -> Config:
        """Returns the config.json of an export, given that of the base model."""
        return config

    def unimplemented(self) -> str | None:
        """Names a setting of the config that this family does not implement."""
        for key, value in self.required.items():
            given = self.config.get(key, value)
            if given != value and (given or value):  # null, false and 0 all mean "off"
                return f"{key}={given}"
        return None

    def reads(self, key: str) -> bool:
        """False for a key that is known to have no effect. It need not tell if the key changes no `Architecture`."""
        return True

    def check_quantization(self) -> None:
        if quantization := self.config.get("quantization_config"):
            if not isinstance(quantization, dict) or quantization.get("quant_method") not in ("mxfp4", "fp8"):
                raise UserError(
                    f"it has quantization_config={quantization}, and Horseshoe reads only mxfp4 and fp8. Name its bf16 "
                    "weights; peft=qlora quantizes them."
                )
            checked(tuple[Count, Count] | None, quantization.get("weight_block_size"), "config.json.weight_block_size")

    def read_architecture(self) -> Architecture:
        self.check_quantization()
        if unimplemented := self.unimplemented():
            raise UserError(f"it has {unimplemented}, which {type(self).__name__} does not implement.")
        try:
            return parse_architecture(self.architecture(), "config.json")
        except KeyError as error:
            raise UserError(f"its config.json lacks {error.args[0]}.") from None
        except (TypeError, ArithmeticError) as error:
            raise UserError(f"its config.json has a value that {type(self).__name__} cannot use: {error}.") from None

    def stored_as(self, param_index: ParameterIndex, name: str, fused_experts: bool = False) -> list[StoredTensor]:
        """Lists the tensors that hold a parameter, by their names in the `transformers` model."""
        tensors = param_index.tensor_names(name)
        is_matrix = len(param_index[name].shape) == 2 and bool(param_index[name].projections)
        expert = expert_of(name)
        if expert is None or not (fused_experts or self.fuses_experts):
            return [StoredTensor(tensor, transposed=self.transposes and is_matrix) for tensor in tensors]
        interleaved = self.fuses_experts and ".linear_fc1." in name
        return [
            StoredTensor(fused_experts_name(name, tensors[0]), expert, self.fuses_experts and is_matrix, interleaved)
        ]

    def name_in_model(self, stored: str) -> str:
        """Returns `transformers`' name for a tensor in a file. A model saved without its head lacks the prefix."""
        name = renamed(stored, {saved: own for own, saved in self.saved_names.items()})
        prefix = self.module_names.get("model", "model")
        return name if name.startswith((f"{prefix}.", "lm_head.")) else f"{prefix}.{name}"

    def ignores(self, tensor: str) -> bool:
        return any(re.search(pattern, tensor) for pattern in (r"rotary_emb\.inv_freq$", *self.ignored_tensors))
