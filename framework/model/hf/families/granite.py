"""Granite's dense models."""

from typing import Any

from framework.model.hf.families.llama import Llama


class Granite(Llama):
    """A Llama with four multipliers."""

    def architecture(self) -> dict[str, Any]:
        fields = {
            key: self.config.get(key) for key in ("embedding_multiplier", "residual_multiplier", "logits_scaling")
        }
        return super().architecture() | fields | {"softmax_scale": self.config.get("attention_multiplier", 1.0)}


class Granite4(Granite):
    """Granite 4 without Mamba layers or experts. Its MLP has the name of a shared expert."""

    defaults = {**Granite.defaults, "num_local_experts": 8, "position_embedding_type": None}
    required = {"num_local_experts": 0, "position_embedding_type": "rope"}
    module_names = {
        "mlp": "shared_mlp",
        "down_proj": "output_linear",
        "gate_proj": "input_linear",
        "up_proj": "input_linear",
    }

    def unimplemented(self) -> str | None:
        has_mamba = set(self.config.get("layer_types") or ["mamba"]) - {"attention", "full_attention"}
        return "Mamba layers" if has_mamba else super().unimplemented()

    def architecture(self) -> dict[str, Any]:
        return super().architecture() | {"ffn_hidden_size": self.config["shared_intermediate_size"]}
