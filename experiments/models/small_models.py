"""A small random model of any causal `model_type`, with the default config of `transformers` as its pattern."""

import contextlib
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from framework.model.hf.general.small_copy import random_model, small_configs
from framework.model.hf.tokenizer import byte_tokenizer

ATTENTION_AMONG_MAMBA = ["mamba", "attention", "mamba", "mamba"] * 8
MISSING: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [2]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "gemma4_text": {"final_logit_softcapping": 30.0},
    "granitemoehybrid": {"layer_types": ATTENTION_AMONG_MAMBA, "mamba_n_heads": 128},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 64, "moe_topk": 8},
    "lfm2": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
}
"""Settings without which a default config does not run, or lacks what the published models are known for."""
_FEWEST_LAYERS = 4


def default_config(model_type: str) -> str:
    return AutoConfig.for_model(model_type, **MISSING.get(model_type, {})).to_json_string(use_diff=False)


def save_small_model(config: str, folder: Path) -> Path:
    """Saves the first small model that runs, with few layers if that is possible, and a byte-level tokenizer."""
    torch.manual_seed(0)
    for candidate in (each for small in small_configs(config) for each in (_shallow(small), small)):
        with contextlib.suppress(Exception):
            model = random_model(candidate)
            for name, tensor in model.state_dict().items():
                if name.endswith("q_norm.weight"):  # A softmax without a scale would magnify rounding errors.
                    tensor /= 8
            model(torch.arange(3, 20)[None], use_cache=False)
            model.generation_config.eos_token_id = byte_tokenizer().eos_token_id
            model.save_pretrained(folder)
            byte_tokenizer().save_pretrained(folder)
            return folder
    raise ValueError("no small copy of it runs")


def _shallow(text: str) -> str:
    """Keeps the fewest first layers that have every kind."""
    config = json.loads(text)
    key = next((key for key in ("num_hidden_layers", "n_layer", "num_layers", "n_layers") if key in config), None)
    if key is None:
        return text
    lists = {name: each for name, each in config.items() if isinstance(each, list) and len(each) == config[key]}
    firsts = [each.index(kind) + 1 for each in lists.values() for kind in each]
    count = min(config[key], max(_FEWEST_LAYERS, (config.get("first_k_dense_replace") or 0) + 1, *firsts))
    if by_layer := config.get("per_layer_config"):
        config["per_layer_config"] = {index: each for index, each in by_layer.items() if int(index) < count}
    return json.dumps(config | {key: count} | {name: each[:count] for name, each in lists.items()})
