"""Finds a Hugging Face config for a random model, so that it can be exported."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from framework.model.hf.families import family_of
from framework.model.hf.family import Config
from framework.model.spec.architecture import TRAINING_ONLY, Architecture

_IN_ANY_FAMILY = *TRAINING_ONLY, "rope_scaling", "moe_layer_freq"


def config_of(model: Architecture) -> Config | None:
    """Returns the first config that its family reads back as the same model, if there is one."""
    for config in _candidates(model):
        if _comparable(family_of(config).read_architecture()) == _comparable(model):
            return config
    return None


def _candidates(model: Architecture) -> Iterator[Config]:
    bias = {"attention_bias": model.add_bias_linear}
    if model.hidden_size % model.num_attention_heads == 0:  # `transformers` demands it, even with a `head_dim`.
        yield _llama_like(model, "llama", "Llama") | bias | {"mlp_bias": model.add_mlp_bias}
    yield _llama_like(model, "mistral", "Mistral") | {"sliding_window": model.sliding_window}
    yield _llama_like(model, "qwen2", "Qwen2")
    yield _llama_like(model, "qwen3", "Qwen3") | bias
    if model.num_moe_experts:
        experts = {
            "num_experts": model.num_moe_experts,
            "moe_intermediate_size": model.moe_ffn_hidden_size,
            "num_experts_per_tok": model.moe_router_topk,
            "mlp_only_layers": [n for n in range(model.num_layers) if not model.of_layer(n).num_moe_experts],
            "norm_topk_prob": not model.moe_router_pre_softmax,
        }
        yield _llama_like(model, "qwen3_moe", "Qwen3Moe") | bias | experts


def _llama_like(model: Architecture, model_type: str, class_prefix: str) -> Config:
    """The keys that the configs of Llama and its relatives share."""
    return {
        "model_type": model_type,
        "architectures": [f"{class_prefix}ForCausalLM"],
        "num_hidden_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.ffn_hidden_size,
        "num_attention_heads": model.num_attention_heads,
        "num_key_value_heads": model.num_query_groups,
        "head_dim": model.kv_channels,
        "vocab_size": model.vocab_size,
        "max_position_embeddings": model.max_sequence_length,
        "tie_word_embeddings": model.share_embeddings_and_output_weights,
        "rms_norm_eps": model.layernorm_epsilon,
        "initializer_range": model.init_method_std,
        "attention_dropout": model.attention_dropout,
        "pad_token_id": model.padding_idx,
        "rope_theta": model.rotary_base,
        "rope_scaling": model.rope_scaling and model.rope_scaling.to_hf(),
    }


def _comparable(model: Architecture) -> list[Architecture]:
    """Each layer's fields, without those that do not decide which family a model belongs to."""
    names = [field.name for field in fields(model) if field.name in _IN_ANY_FAMILY or "init_method" in field.name]
    blank: dict[str, Any] = dict.fromkeys(names)
    return [replace(model.of_layer(layer), **blank) for layer in range(model.num_layers)]
