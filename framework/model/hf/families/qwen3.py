"""Qwen3's dense models."""

from typing import Any

from framework.model.hf.families.qwen2 import Qwen2


class Qwen3(Qwen2):
    """Queries and keys have a norm in place of Qwen2's biases."""

    defaults = {**Qwen2.defaults, "head_dim": 128}

    def architecture(self) -> dict[str, Any]:
        own = {"qk_layernorm": True, "add_qkv_bias": False, "add_bias_linear": self.config.get("attention_bias")}
        return super().architecture() | own
