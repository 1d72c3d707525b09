"""A small config for each model family, with all that is particular to it. Windows are shorter than the samples."""

from typing import NamedTuple

from tests import oracle

SLIDING = "sliding_attention"
FULL = "full_attention"
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 16}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0, 1.5], "long_factor": [2.0, 5.0]}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 6}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.5,
}
HYBRID = {
    "layer_types": ["linear_attention", FULL, "linear_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1e-3,
}
SHARED_EXPERT = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 12,
}
GEMMA4 = {
    "sliding_window": 9,
    "layer_types": [SLIDING, FULL, SLIDING, FULL],
    "hidden_size_per_layer_input": 0,
    "global_head_dim": 16,
    "final_logit_softcapping": 1.5,
    "rms_norm_eps": 1e-3,
}
DENSE_GRANITE = {"num_local_experts": 0, "position_embedding_type": "rope", "layer_types": ["attention"] * 4}


class Case(NamedTuple):
    family: str
    tied: bool
    config: dict
    resumed_under: str
    has_rounded_zeros: bool = False
    """Whether some gradients are 0 in theory, and rounding errors in one implementation or in both."""


CASES = {
    "llama": Case(
        "llama",
        False,
        {"attention_bias": True, "mlp_bias": True},
        "parallelism=pp parallelism.tp=2 parallelism.sequence_parallel=true",
    ),
    "mistral": Case("mistral", False, {"sliding_window": 9}, "parallelism=vpp"),
    "ministral": Case("ministral", True, {"sliding_window": 9, "layer_types": [FULL, SLIDING] * 2}, "parallelism.cp=2"),
    "ministral3": Case(
        "ministral3",
        False,
        {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 0.5}},
        "parallelism.cp=2",
    ),
    "mixtral": Case("mixtral", False, EXPERTS | {"sliding_window": 9}, "parallelism.dp=2 parallelism.ep=2", True),
    "qwen2": Case("qwen2", True, QWEN_WINDOW, "parallelism.dp=2 parallelism.zero_stage=3"),
    "qwen3": Case("qwen3", False, QWEN_WINDOW | {"attention_bias": True}, "parallelism=ldt parallelism.edge_tp=2"),
    "qwen3_moe": Case(
        "qwen3_moe",
        True,
        EXPERTS | {"moe_intermediate_size": 20, "decoder_sparse_step": 2},
        "parallelism=dualpipev parallelism.pp=1 trainer.kernels=fast",
    ),
    "qwen3_moe_normalized": Case(
        "qwen3_moe",
        False,
        EXPERTS | QWEN_WINDOW | {"moe_intermediate_size": 20, "norm_topk_prob": True, "mlp_only_layers": [2]},
        "parallelism=dualpipev parallelism.dp=2 parallelism.zero_stage=3",
        True,
    ),
    "qwen3_5": Case(
        "qwen3_5_text", True, HYBRID, "parallelism.tp=2 parallelism.sequence_parallel=true parallelism.recompute=true"
    ),
    "qwen3_5_moe": Case(
        "qwen3_5_moe_text",
        False,
        HYBRID | SHARED_EXPERT,
        "parallelism=zero_bubble_v parallelism.pp=1 parallelism.dp=2 parallelism.ep=2 parallelism.zero_stage=3",
        True,
    ),
    "qwen3_next": Case(
        "qwen3_next",
        False,
        HYBRID | SHARED_EXPERT | {"mlp_only_layers": [1], "norm_topk_prob": False, "attention_bias": True},
        "parallelism=pp",
        True,
    ),
    "gemma3": Case(
        "gemma3_text",
        True,
        {
            "sliding_window": 9,
            "layer_types": [SLIDING, SLIDING, FULL, SLIDING],
            "query_pre_attn_scalar": 200,
            "rope_parameters": {
                FULL: {"rope_type": "linear", "factor": 4.0, "rope_theta": 1000.0},
                SLIDING: {"rope_type": "default", "rope_theta": 30.0},
            },
        },
        "parallelism.tp=2 parallelism.sequence_parallel=true parallelism.recompute=true",
    ),
    "gemma4": Case(
        "gemma4_text",
        True,
        GEMMA4 | {"num_key_value_heads": 6, "attention_k_eq_v": True, "num_global_key_value_heads": 2},
        "parallelism.tp=2 parallelism.sequence_parallel=true parallelism.cp=2 trainer.kernels=fast",
    ),
    "gemma4_moe": Case(
        "gemma4_text",
        True,
        GEMMA4 | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 20},
        "parallelism.tp=2 parallelism.sequence_parallel=true parallelism.dp=2 parallelism.ep=2",
        True,
    ),
    "gemma4_unified": Case("gemma4_unified_text", False, GEMMA4 | {"attention_bias": True}, "parallelism=dualpipev"),
    "phi3": Case(
        "phi3",
        True,
        {
            "hidden_size": 48,
            "sliding_window": 40,
            "original_max_position_embeddings": 70,
            "rope_parameters": LONG_ROPE | {"partial_rotary_factor": 0.5},
        },
        "parallelism=pp",
    ),
    "smollm3": Case(
        "smollm3",
        True,
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9},
        "parallelism=pp",
    ),
    "olmo2": Case("olmo2", False, {}, "parallelism.tp=2 parallelism.sequence_parallel=true parallelism.cp=2"),
    "granite": Case("granite", True, MULTIPLIERS, "parallelism=pp"),
    "granite4": Case(
        "granitemoehybrid", True, MULTIPLIERS | DENSE_GRANITE | {"shared_intermediate_size": 40, "mamba_n_heads": 2}, ""
    ),
    "deepseek_v3": Case(
        "deepseek_v3",
        False,
        {
            "q_lora_rank": 20,
            "kv_lora_rank": 12,
            "qk_nope_head_dim": 6,
            "qk_rope_head_dim": 8,
            "v_head_dim": 10,
            "n_routed_experts": 12,
            "n_group": 4,
            "topk_group": 2,
            "num_experts_per_tok": 4,
            "n_shared_experts": 2,
            "moe_intermediate_size": 12,
            "first_k_dense_replace": 1,
            "num_key_value_heads": 6,
            "rms_norm_eps": 1e-3,
            "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2},
        },
        "parallelism.dp=2 parallelism.ep=2 parallelism.zero_stage=1",
        True,
    ),
    "gpt_oss": Case(
        "gpt_oss",
        False,
        EXPERTS | {"sliding_window": 9, "swiglu_limit": 1.5, "intermediate_size": 24},
        "parallelism.cp=2 parallelism.dp=2 parallelism.ep=2 parallelism.zero_stage=3",
        True,
    ),
    "gpt2": Case(
        "gpt2",
        True,
        {"n_inner": 48, "n_positions": 256, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
        "parallelism=pp parallelism.tp=2 parallelism.sequence_parallel=true",
        True,
    ),
}


def save_model(folder, name, **changes):
    case = CASES[name]
    config = {"vocab_size": 264, "num_hidden_layers": 4, "tied": case.tied} | case.config | changes
    return oracle.save_llama(folder, family=case.family, **config)
