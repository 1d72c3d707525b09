"""The model families that Horseshoe ships, one to a file."""

from dataclasses import fields, replace
from typing import Any

from framework.config.components import imported
from framework.errors import UserError
from framework.model.hf.family import Config, ModelFamily
from framework.model.hf.multimodal import LanguageModelOf, text_config
from framework.model.nn.extensions import hiding_extensions
from framework.model.spec.architecture import TRAINING_ONLY, Architecture

FAMILIES = {
    "llama": "llama.Llama",
    "mistral": "mistral.Mistral",
    "ministral": "mistral.Mistral",
    "ministral3": "ministral3.Ministral3",
    "mixtral": "mixtral.Mixtral",
    "qwen2": "qwen2.Qwen2",
    "qwen3": "qwen3.Qwen3",
    "qwen3_moe": "qwen3_moe.Qwen3Moe",
    "gemma3_text": "gemma3.Gemma3",
    "phi3": "phi3.Phi3",
    "smollm3": "smollm3.SmolLM3",
    "olmo2": "olmo2.Olmo2",
    "granite": "granite.Granite",
    "granitemoehybrid": "granite.Granite4",
    "deepseek_v3": "deepseek_v3.DeepseekV3",
    "gpt_oss": "gpt_oss.GptOss",
    "gpt2": "gpt2.GPT2",
}
"""The class of each `model_type`. It is imported on demand, since one with a layer of its own imports Megatron."""

_OF_RANDOM_MODELS = "llama", "mistral", "qwen2", "qwen3", "qwen3_moe"
_IN_ANY_FAMILY = *TRAINING_ONLY, "rope_scaling", "moe_layer_freq"


def family_of(config: Config, own: str | None = None) -> ModelFamily:
    """The family of a config.json. `own` is the import path of a user's, which then takes any config."""
    text = text_config(config)
    if own is None and (text or config).get("model_type") not in FAMILIES:
        raise UserError(
            f"it is of the family {(text or config).get('model_type')}, and Horseshoe has {', '.join(FAMILIES)}. "
            "To add one, subclass framework.ModelFamily, and name it in model.family."
        )
    family = _family_class(own or f"{__name__}.{FAMILIES[(text or config)['model_type']]}")(text or config)
    return LanguageModelOf(family) if text else family


def config_of(model: Architecture) -> Config | None:
    """The config.json of a random model, if a family has its architecture."""
    for model_type in _OF_RANDOM_MODELS:
        config = _family_class(f"{__name__}.{FAMILIES[model_type]}").config_of(model)
        if config and _arithmetic(family_of(config).read_architecture()) == _arithmetic(model):
            return config
    return None


def _family_class(path: str) -> type[ModelFamily]:
    with hiding_extensions():
        found = imported(path, "model.family")
    if not (isinstance(found, type) and issubclass(found, ModelFamily)):
        raise UserError(f"model.family={path} is not a framework.ModelFamily; subclass it.")
    return found


def _arithmetic(model: Architecture) -> list[Architecture]:
    """Each layer's fields, without those that make no difference to which family it is of."""
    names = [field.name for field in fields(model) if field.name in _IN_ANY_FAMILY or "init_method" in field.name]
    blank: dict[str, Any] = dict.fromkeys(names)
    return [replace(model.of_layer(layer), **blank) for layer in range(model.num_layers)]
