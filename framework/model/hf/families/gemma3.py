"""Gemma 3's language model."""

from typing import Any

from framework.errors import UserError
from framework.model.hf.family import ModelFamily
from framework.model.hf.rope import rope_parameters


class Gemma3(ModelFamily):
    """Gemma 3: sliding and full layers with different RoPE bases, norms after each block, and a scaled embedding."""

    defaults = {  # The config of a multimodal Gemma leaves out even sizes.
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "pad_token_id": 0,
    }
    required = {"final_logit_softcapping": None, "attn_logit_softcapping": None, "use_bidirectional_attention": False}
    module_names = {
        "post_self_attn_layernorm": "post_attention_layernorm",
        "post_attention_layernorm": "pre_feedforward_layernorm",
        "post_mlp_layernorm": "post_feedforward_layernorm",
    }
    activation_key = "hidden_activation"

    def architecture(self) -> dict[str, Any]:
        config = self.config
        slides = [(layer + 1) % config["sliding_window_pattern"] > 0 for layer in range(config["num_hidden_layers"])]
        local_rope = (config.get("rope_parameters") or {}).get("sliding_attention") or {}
        if (kind := local_rope.get("rope_type", "default")) != "default":
            raise UserError(f"its sliding layers have rope_type={kind}, and Horseshoe implements only default there.")
        return {
            **super().architecture(),
            **self.windows(config["sliding_window"], slides),
            "rotary_base_local": local_rope.get("rope_theta", config["rope_local_base_freq"]),
            "norm_position": "both",
            "layernorm_zero_centered_gamma": True,
            "qk_layernorm": True,
            "add_bias_linear": config.get("attention_bias"),
            "softmax_scale": config["query_pre_attn_scalar"] ** -0.5,
            "embedding_multiplier": config["hidden_size"] ** 0.5,
        }

    def rope_parameters(self) -> dict[str, Any]:
        of_full_layers = (self.config.get("rope_parameters") or {}).get("full_attention") or {}
        rope = of_full_layers | (self.config.get("rope_scaling") or {})
        if "type" in rope and "rope_type" not in rope:
            raise UserError("its rope_scaling has a type, which `transformers` ignores here. Call it rope_type.")
        return rope_parameters({"rope_parameters": rope})
