"""Phi-3, Phi-3.5 and Phi-4."""

from typing import Any

from framework.model.hf.family import ModelFamily


class Phi3(ModelFamily):
    """Phi-3: fused projections in `transformers` too, and RoPE that may rotate only a part of each head."""

    defaults = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 32000,
    }
    module_names = {
        "q_proj": "qkv_proj",
        "k_proj": "qkv_proj",
        "v_proj": "qkv_proj",
        "gate_proj": "gate_up_proj",
        "up_proj": "gate_up_proj",
    }
    rotates_partly = True

    def architecture(self) -> dict[str, Any]:
        window = self.windows(self.config.get("sliding_window"))
        return super().architecture() | window | {"hidden_dropout": self.config.get("resid_pdrop")}

    def rope_parameters(self) -> dict[str, Any]:
        rope = super().rope_parameters()
        if rope["rope_type"] in ("su", "yarn"):  # as its first configs called it
            rope["rope_type"] = "longrope"
        return rope
