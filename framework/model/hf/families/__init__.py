"""The model families that Horseshoe ships, one to a file."""

from framework.config.components import imported
from framework.errors import UserError
from framework.model.hf.family import Config, ModelFamily
from framework.model.hf.multimodal import LanguageModelOf, text_config
from framework.model.nn.extensions import hiding_extensions

FAMILIES = {
    "llama": "llama.Llama",
    "mistral": "mistral.Mistral",
    "ministral": "mistral.Mistral",
    "ministral3": "ministral3.Ministral3",
    "mixtral": "mixtral.Mixtral",
    "qwen2": "qwen2.Qwen2",
    "qwen3": "qwen3.Qwen3",
    "qwen3_moe": "qwen3_moe.Qwen3Moe",
    "qwen3_next": "qwen3_5.Qwen3Next",
    "qwen3_5_text": "qwen3_5.Qwen35",
    "qwen3_5_moe_text": "qwen3_5.Qwen35Moe",
    "gemma3_text": "gemma3.Gemma3",
    "gemma4_text": "gemma4.Gemma4",
    "gemma4_unified_text": "gemma4.Gemma4Unified",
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
TRANSFORMERS = "transformers"
"""The `model.family` that takes the general path for any model."""
GENERAL = "framework.model.hf.general.family.TransformersFamily"


def family_of(config: Config, import_path: str | None = None) -> ModelFamily:
    """Returns the family of a config.json. A user's family, named by `import_path`, is used for any config.

    A model that none of ours implements runs through the layers of `transformers`.
    """
    text = text_config(config)
    own = text or config
    if import_path:
        family = _load(GENERAL if import_path == TRANSFORMERS else import_path)(own)
    else:
        shipped = FAMILIES.get(own.get("model_type", ""))
        family = _load(f"{__name__}.{shipped}" if shipped else GENERAL)(own)
        if family.unimplemented():
            family = _load(GENERAL)(own)
    return LanguageModelOf(family) if text else family


def _load(import_path: str) -> type[ModelFamily]:
    with hiding_extensions():
        family = imported(import_path, "model.family")
    if not (isinstance(family, type) and issubclass(family, ModelFamily)):
        raise UserError(f"model.family={import_path} is not a framework.ModelFamily; subclass it.")
    return family
