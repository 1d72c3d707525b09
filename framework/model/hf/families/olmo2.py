"""OLMo 2."""

from typing import Any

from framework.model.hf.family import ModelFamily


class Olmo2(ModelFamily):
    """OLMo 2: norms after each block, and query and key norms over all heads at once."""

    defaults = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "pad_token_id": 1}
    module_names = {
        "post_self_attn_layernorm": "post_attention_layernorm",
        "post_mlp_layernorm": "post_feedforward_layernorm",
    }

    def architecture(self) -> dict[str, Any]:
        return super().architecture() | {
            "norm_position": "post",
            "qk_layernorm": True,
            "qk_layernorm_across_heads": True,
            "add_bias_linear": self.config.get("attention_bias"),
        }
