"""SmolLM3."""

from typing import Any

from framework.model.hf.families.llama import Llama


class SmolLM3(Llama):
    """A Llama in which some layers have no positions. Those may have a window."""

    defaults = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
        "tie_word_embeddings": True,
        "pad_token_id": 128004,
    }

    def architecture(self) -> dict[str, Any]:
        config = self.config
        layers = range(self.config["num_hidden_layers"])
        # Despite its name, `no_rope_layers` has a 1 for each layer that rotates.
        rotates = config.get("no_rope_layers") or [(n + 1) % config["no_rope_layer_interval"] for n in layers]
        unrotated = [not each for each in rotates[: len(layers)]]
        window = config.get("sliding_window") if config.get("use_sliding_window") else None
        return super().architecture() | self.windows(window, unrotated) | {"no_rope_freq": list(map(int, unrotated))}
