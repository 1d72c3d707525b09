"""DeepSeek-V3 and R1, and the models that share their code."""

from typing import Any

from framework.errors import UserError
from framework.model.hf.family import Config, ModelFamily
from framework.model.hf.rope import yarn_mscale


class DeepseekV3(ModelFamily):
    """Latent attention, shared experts, and routing by groups. As in `transformers`, its MTP layer is not loaded."""

    defaults = {
        "max_position_embeddings": 4096,
        "rope_interleave": True,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
    }
    required = {"attention_bias": False}
    module_names = {
        "q_norm": "q_a_layernorm",
        "kv_layernorm": "kv_a_layernorm",
        "expert_bias": "e_score_correction_bias",
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.ignored_tensors = [rf"^model\.layers\.{config.get('num_hidden_layers')}\."]

    def architecture(self) -> dict[str, Any]:
        return super().architecture() | self._attention() | self._experts()

    def exported_config(self, config: Config) -> Config:
        return config | dict.fromkeys(config.keys() & {"num_nextn_predict_layers", "num_mtp_layers"}, 0)

    def _attention(self) -> dict[str, Any]:
        config = self.config
        rope = self.rope_parameters()
        mscale = 1.0
        if rope["rope_type"] != "default":
            mscale = yarn_mscale(rope.get("factor", 1), rope.get("mscale_all_dim", 0))
        return {
            "multi_latent_attention": True,
            "num_query_groups": config["num_attention_heads"],
            "kv_channels": config["v_head_dim"],
            "q_lora_rank": config["q_lora_rank"],
            "kv_lora_rank": config["kv_lora_rank"],
            "latent_layernorm_epsilon": 1e-6,  # whatever rms_norm_eps is
            "qk_head_dim": config["qk_nope_head_dim"],
            "qk_pos_emb_head_dim": config["qk_rope_head_dim"],
            "v_head_dim": config["v_head_dim"],
            "rotary_interleaved": config["rope_interleave"],
            "softmax_scale": mscale**2 / (config["qk_nope_head_dim"] + config["qk_rope_head_dim"]) ** 0.5,
        }

    def _experts(self) -> dict[str, Any]:
        config = self.config
        top = self.config["num_experts_per_tok"]
        chosen_groups = config["topk_group"]
        is_grouped = chosen_groups < config["n_group"]
        # Megatron scores a group by as many experts as each chosen group must give, and `transformers` by two.
        if is_grouped and top // chosen_groups != 2:
            raise UserError(
                f"it has num_experts_per_tok={top} and topk_group={chosen_groups}, and Horseshoe implements groups "
                "only with two experts a group."
            )
        if bool(config["norm_topk_prob"]) != (top > 1):
            raise UserError(f"at num_experts_per_tok={top}, Horseshoe implements only norm_topk_prob={top > 1}.")
        return {
            "num_moe_experts": config["n_routed_experts"],
            "moe_ffn_hidden_size": config["moe_intermediate_size"],
            "moe_shared_expert_intermediate_size": config["moe_intermediate_size"] * config["n_shared_experts"] or None,
            "moe_layer_freq": [int(n >= config["first_k_dense_replace"]) for n in range(config["num_hidden_layers"])],
            "moe_router_topk": top,
            "moe_router_score_function": "sigmoid",
            "moe_router_topk_scaling_factor": config["routed_scaling_factor"],
            "moe_router_enable_expert_bias": True,
            "moe_router_bias_update_rate": 0.0,  # `transformers` leaves the bias as it is.
            "moe_router_num_groups": config["n_group"] if is_grouped else None,
            "moe_router_group_topk": chosen_groups if is_grouped else None,
        }
