"""Mixtral."""

from typing import Any

from framework.model.hf.family import ModelFamily


class Mixtral(ModelFamily):
    """A Mistral with experts in every layer."""

    defaults = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    required = {"router_jitter_noise": 0.0}
    saved_names = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}

    def architecture(self) -> dict[str, Any]:
        config = self.config
        return {
            **super().architecture(),
            **self.windows(config.get("sliding_window")),
            "num_moe_experts": config["num_local_experts"],
            "moe_router_topk": config["num_experts_per_tok"],
            **self.auxiliary_loss(config["num_hidden_layers"]),
        }
