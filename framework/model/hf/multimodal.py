"""The language model inside a multimodal checkpoint. It is trained and exported alone."""

from typing import Any

from framework.model.hf.family import Config, ModelFamily, StoredTensor
from framework.model.spec.architecture import Architecture
from framework.model.spec.parameter_index import ParameterIndex

_TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
"""Maps each multimodal `model_type` to the default `model_type` of its language model.

Any other is known by a `text_config` that has its `model_type` with `_text` added.
"""
_CLASSES = {
    "gemma3_text": "Gemma3",
    "gemma4_text": "Gemma4",
    "gemma4_unified_text": "Gemma4Unified",
    "mistral": "Mistral",
    "ministral3": "Ministral3",
    "qwen3_5_text": "Qwen3_5",
    "qwen3_5_moe_text": "Qwen3_5Moe",
}
_INHERITED = "bos_token_id", "eos_token_id", "quantization_config"


def text_config(config: Config) -> Config | None:
    """The config of the language model, if this is a multimodal one's."""
    model_type = config.get("model_type", "")
    default = _TEXT_TYPES.get(model_type)
    if default is None and (config.get("text_config") or {}).get("model_type") != f"{model_type}_text":
        return None
    inherited = {key: config[key] for key in _INHERITED if config.get(key) is not None}
    return {"model_type": default, **(config.get("text_config") or {}), **inherited}


def with_text_config(config: Config, text: Config) -> Config:
    return config | {"text_config": text} if text_config(config) else text


class LanguageModelOf(ModelFamily):
    """A family with the tensor names that it has inside a multimodal model. `peft` loads adapters by those names."""

    saved_names = {"model.language_model": "language_model.model", "lm_head": "language_model.lm_head"}

    def __init__(self, text: ModelFamily) -> None:
        self.text = text
        self.warnings = text.warnings
        self.ignored_tensors = (
            r"\b(visual|(vision|audio)_\w+|embed_(vision|audio)|multi_modal_projector)\.",
            *text.ignored_tensors,
        )
        # Llama 4 nests its language model in another way, and `AutoModelForCausalLM` loads that alone.
        is_nested = text.config.get("model_type") != "llama4_text"
        self.module_names = {**text.module_names, "model": "model.language_model" if is_nested else "model"}
        self._is_nested = is_nested

    def name_in_model(self, stored: str) -> str:
        return super().name_in_model(stored) if self._is_nested else stored.removeprefix("language_model.")

    def read_architecture(self) -> Architecture:
        return self.text.read_architecture()

    def stored_as(self, param_index: ParameterIndex, name: str, fused_experts: bool = False) -> list[StoredTensor]:
        return self.text.stored_as(param_index, name, fused_experts)

    def reads(self, key: str) -> bool:
        return self.text.reads(key)

    def exported_config(self, config: Config) -> Config:
        text: dict[str, Any] = text_config(config) or {}
        name = _CLASSES.get(text["model_type"])
        return self.text.exported_config(text | ({"architectures": [f"{name}ForCausalLM"]} if name else {}))
