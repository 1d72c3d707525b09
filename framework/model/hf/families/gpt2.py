"""GPT-2."""

from typing import Any

from framework.model.hf.family import ModelFamily


class GPT2(ModelFamily):
    """Learned positions, LayerNorm, biases, an MLP without a gate, and transposed matrices."""

    defaults = {
        "n_positions": 1024,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "resid_pdrop": 0.1,
        "embd_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
    }
    required = {"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}
    module_names = {
        "model": "transformer",
        "embed_tokens": "wte",
        "embed_positions": "wpe",
        "layers": "h",
        "norm": "ln_f",
        "input_layernorm": "ln_1",
        "self_attn": "attn",
        "post_attention_layernorm": "ln_2",
        "q_proj": "c_attn",
        "k_proj": "c_attn",
        "v_proj": "c_attn",
        "o_proj": "c_proj",
        "up_proj": "c_fc",
        "down_proj": "c_proj",
    }
    ignored_tensors = (r"\.attn\.(masked_)?bias$",)  # the causal mask
    transposes = True
    activation_key = "activation_function"

    def architecture(self) -> dict[str, Any]:
        config = self.config
        return {
            "num_layers": config["n_layer"],
            "hidden_size": config["n_embd"],
            "ffn_hidden_size": config.get("n_inner") or 4 * config["n_embd"],
            "num_attention_heads": config["n_head"],
            "num_query_groups": config["n_head"],
            "kv_channels": config["n_embd"] // config["n_head"],
            "vocab_size": config["vocab_size"],
            "max_sequence_length": config["n_positions"],
            "share_embeddings_and_output_weights": config["tie_word_embeddings"],
            "position_embedding_type": "learned_absolute",
            "rotary_base": config["rope_theta"],  # It has no effect.
            "normalization": "LayerNorm",
            "layernorm_epsilon": config["layer_norm_epsilon"],
            "activation_func": self.activation(),
            "gated_linear_unit": False,
            "add_bias_linear": True,
            "softmax_scale": None if config["scale_attn_weights"] else 1.0,
            "init_method_std": config["initializer_range"],
            "hidden_dropout": config["resid_pdrop"],
            "embedding_dropout": config["embd_pdrop"],
            "attention_dropout": config["attn_pdrop"],
        }
