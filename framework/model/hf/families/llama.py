"""Llama, and the many models that share its code, such as SmolLM2."""

from typing import Any

from framework.model.hf.family import ModelFamily


class Llama(ModelFamily):
    """Llama, whose attention and MLP may have biases."""

    defaults = {"max_position_embeddings": 2048}

    def architecture(self) -> dict[str, Any]:
        biases = {
            "add_bias_linear": self.config.get("attention_bias"),
            "add_mlp_bias": bool(self.config.get("mlp_bias")),
        }
        return super().architecture() | biases
