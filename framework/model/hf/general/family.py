"""The `ModelFamily` of every model for which Horseshoe has none of its own."""

import hashlib
import json
from dataclasses import replace

from framework.model.hf.family import Config, ModelFamily
from framework.model.hf.general.admission import admit
from framework.model.nn.skeleton import read_config
from framework.model.spec.architecture import Architecture

_OF_THE_FILES = {
    *("_name_or_path", "architectures", "auto_map", "dtype", "torch_dtype", "quantization_config"),
    *("transformers_version", "transformers_weights"),
}
_CHANGED_BY_AN_EXPORT = "bos_token_id", "eos_token_id", "use_cache"


class TransformersFamily(ModelFamily):
    """Its architecture is what a trial finds, and its tensors are read and written as `transformers` does."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.warnings = []

    def read_architecture(self) -> Architecture:
        self.check_quantization()
        config = {key: value for key, value in self.config.items() if key not in _OF_THE_FILES}
        identity = json.dumps(config | dict.fromkeys(_CHANGED_BY_AN_EXPORT), sort_keys=True)
        return replace(admit(json.dumps(config)), config_hash=hashlib.sha256(identity.encode()).hexdigest()[:12])

    def reads(self, key: str) -> bool:
        return hasattr(read_config(json.dumps({"model_type": self.config["model_type"]})), key)

    def exported_config(self, config: Config) -> Config:
        from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

        model_class = MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[config["model_type"]]]
        return config | {"architectures": [model_class.__name__]}

    def name_in_model(self, stored: str) -> str:
        return stored
