"""Mistral and Ministral."""

from typing import Any

from framework.model.hf.family import ModelFamily


class Mistral(ModelFamily):
    """Mistral has a sliding window in all layers. Ministral has it in those that `layer_types` names."""

    defaults = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}

    def architecture(self) -> dict[str, Any]:
        config = self.config
        return super().architecture() | self.windows(config["sliding_window"], [True] * config["num_hidden_layers"])
