"""The base class of a model family, which maps a Hugging Face config and its tensors' names to ours."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from framework.config.components import checked
from framework.config.settings import Count
from framework.errors import UserError
from framework.model.hf.rope import read_rope
from framework.model.spec.architecture import Architecture
from framework.model.spec.parameter_index import ParameterIndex, expert_of
from framework.model.spec.tensor_names import renamed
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
    **{"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"},
    **{"quick_gelu": "quick_gelu", "relu": "relu", "relu2": "squared_relu"},
}
_SLIDING, _FULL = "sliding_attention", "full_attention"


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
    """A Hugging Face `model_type`. As it stands it describes a Llama without biases, and a subclass says what differs.

    It is built with a model's config.json, which it keeps as `config`.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    """What `transformers` assumes for keys that config.json leaves out."""
    required: ClassVar[Mapping[str, Any]] = {}
    """The keys of which only one value is implemented. A config with another is refused."""
    module_names: ClassVar[Mapping[str, str]] = {}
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

    def __init__(self, config: Config) -> None:
        self.config = {**_DEFAULTS, **self.defaults, **config}
        self.remarks: list[str] = []
        """Warnings about the config."""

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
            **self.rope(),
        }

    def activation(self, key: str = "hidden_act") -> str:
        if (name := self.config[key]) not in _ACTIVATIONS:
            raise UserError(f"it has {key}={name}, and Horseshoe implements {', '.join(_ACTIVATIONS)}.")
        return _ACTIVATIONS[name]

    def rope(self) -> dict[str, Any]:
        """The fields that describe rotary positions."""
        return read_rope(self.config, self.rotates_partly, self.remarks)

    def windows(self, size: int | None, slides: Sequence[bool] | None = None) -> dict[str, Any]:
        """The fields for a sliding window. Given `slides`, only those layers have it, or those in `layer_types`."""
        if slides is not None and (kinds := self.config.get("layer_types")):
            if unknown := set(kinds) - {_SLIDING, _FULL}:
                raise UserError(f"its layer_types have {min(unknown)}, which Horseshoe does not implement.")
            slides = [kind == _SLIDING for kind in kinds]
        if not size or (slides is not None and not any(slides)):
            return {}
        is_mixed = slides is not None and not all(slides)
        return {"sliding_window": size, "sliding_window_layers": list(map(int, slides or ())) if is_mixed else None}

    def auxiliary_loss(self, sparse_layers: int) -> dict[str, Any]:
        """The field for the load-balancing loss, which `transformers` adds if the config has `output_router_logits`."""
        config = self.config
        # `transformers` has one loss for all layers, whose minimum is top-k. Ours is per layer, with a minimum of 1.
        coefficient = config.get("router_aux_loss_coef", 0.001) * config["num_experts_per_tok"] / max(1, sparse_layers)
        return {"moe_aux_loss_coeff": coefficient * bool(config.get("output_router_logits"))}

    def exported_config(self, config: Config) -> Config:
        """Returns the config.json of an export, given that of the base model."""
        return config

    @classmethod
    def config_of(cls, model: Architecture) -> Config | None:
        """Proposes a config for a random model, which is exported with it if `architecture` reads it back the same."""
        return None

    def read_architecture(self) -> Architecture:
        for key, value in {"quantization_config": None, **self.required}.items():
            if (given := self.config.get(key, value)) != value and (given or value):
                hint = " Name its bf16 weights; peft=qlora quantizes them." * (key == "quantization_config")
                raise UserError(f"it has {key}={given}, and Horseshoe implements only {key}={value}.{hint}")
        try:
            return parse_architecture(self.architecture(), "config.json")
        except KeyError as error:
            raise UserError(f"its config.json lacks {error.args[0]}.") from None
        except (TypeError, ArithmeticError) as error:
            raise UserError(f"its config.json has a value that {type(self).__name__} cannot use: {error}.") from None

    def stored_as(self, param_index: ParameterIndex, name: str, fused_experts: bool = False) -> list[StoredTensor]:
        """The tensors that hold a parameter, by their names in the `transformers` model."""
        tensors, spec = param_index.tensor_names(name), param_index[name]
        is_matrix = len(spec.shape) == 2 and bool(spec.projections)
        if (expert := expert_of(name)) is None or not (fused_experts or self.fuses_experts):
            return [StoredTensor(tensor, transposed=self.transposes and is_matrix) for tensor in tensors]
        is_first = ".linear_fc1." in name
        fused = f"{tensors[0].rsplit('.', 3)[0]}.{'gate_up' if is_first else 'down'}_proj{'_bias' * (not is_matrix)}"
        return [StoredTensor(fused, expert, self.fuses_experts and is_matrix, self.fuses_experts and is_first)]

    def name_in_model(self, stored: str) -> str:
        """What `transformers` calls a tensor of a file. One that was saved without a head lacks the model's prefix."""
        name = renamed(stored, {saved: own for own, saved in self.saved_names.items()})
        prefix = self.module_names.get("model", "model")
        return name if name.startswith((f"{prefix}.", "lm_head.")) else f"{prefix}.{name}"

    def ignores(self, tensor: str) -> bool:
        return any(re.search(pattern, tensor) for pattern in (r"rotary_emb\.inv_freq$", *self.ignored_tensors))
