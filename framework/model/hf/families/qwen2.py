"""Qwen2 and Qwen2.5."""

from typing import Any

from framework.model.hf.family import ModelFamily


class Qwen2(ModelFamily):
    """Queries, keys and values have biases. With `use_sliding_window`, the later layers have a window."""

    defaults = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}

    def architecture(self) -> dict[str, Any]:
        config = self.config
        slides = [layer >= config["max_window_layers"] for layer in range(config["num_hidden_layers"])]
        window = config["sliding_window"] if config.get("use_sliding_window") else None
        return super().architecture() | self.windows(window, slides) | {"add_qkv_bias": True}
