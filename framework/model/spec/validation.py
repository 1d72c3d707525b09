"""Parses and validates `model.architecture`, rejecting contradictory, ineffective and unsupported settings."""

import ast
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, replace
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from framework.config.components import checked, unknown_key
from framework.config.settings import NonNegative
from framework.errors import UserError
from framework.model.spec.architecture import TRAINING_ONLY, Architecture

KEY = "model.architecture"

_NOT_YET = "which Horseshoe does not support yet"
_UNSUPPORTED = {
    r"context_parallel|cp_comm|_cp_rank": "cannot be set here. Set parallelism.cp for context parallelism",
    r"expert_(model|tensor)?_?parallel|deepep|hybridep|moe_extended": (
        "cannot be set here. Set parallelism.ep for expert parallelism"
    ),
    r"fp8": "cannot be set here. Choose precision=fp8 for FP8",
    r"fp4": f"asks for FP4, {_NOT_YET}",
    r"transformer_impl|use_te_|tp_comm_overlap$|grouped_gemm|(rope|permute|router)_fusion|cpu_offloading$": (
        f"needs TransformerEngine, {_NOT_YET}"
    ),
    r"tensor_model_parallel_size": "cannot be set here. Set parallelism.tp",
    r"^sequence_parallel": "cannot be set here. Set parallelism.sequence_parallel",
    r"pipeline": "cannot be set here. Choose parallelism, and set parallelism.pp and parallelism.layers",
    r"recompute": "cannot be set here. Set parallelism.recompute",
    r"^(fp16|bf16|params_dtype)$|autocast": "cannot be set here. Choose precision",
}
_BIAS_RATE = "moe_router_bias_update_rate"
_SHAPE_FIELDS = {"moe_shared_expert_gate", "softmax_scale"}
"""Megatron's other fields that presets have as part of their shape. A pretrained model's config decides them."""
_OFF = "None", "False", "1", "local"
_NOT_IN_LATENT_ATTENTION = (
    "qk_layernorm",
    "qk_l2_norm",
    "add_qkv_bias",
    "rotary_percent",
    "attention_output_gate",
    "gated_attention",
    "value_layernorm",
    "global_attention",
)
_ONLY_WITH = {
    "num_moe_experts": r"moe_.*|add_router_bias",
    "multi_latent_attention": r"(q|kv)_lora_rank|(qk|qk_pos_emb|v)_head_dim|latent_layernorm_epsilon",
    "sliding_window": r"sliding_window_layers|rotary_base_local",
    "sliding_window_layers": r"global_attention",
    "moe_shared_expert_intermediate_size": r"moe_normalizes_branches",
    "qk_layernorm": r"qk_layernorm_across_heads",
    "layer_spec": r"layer_spec_arguments",
    "mtp_num_layers": r"mtp_loss_scaling_factor",
}


def read_architecture(given: Mapping[str, Any]) -> Architecture:
    """Builds and validates the architecture of a randomly initialized model."""
    architecture = parse_architecture(given, KEY)
    if contradiction := next(_ineffective_settings(architecture), None) or next(contradictions(architecture), None):
        raise UserError(f"{KEY}: {contradiction}.")
    return architecture


def parse_architecture(given: Mapping[str, Any], key: str) -> Architecture:
    """Builds an architecture from the fields at `key`, and checks each of them alone."""
    own, others = _split_fields(given)
    own.setdefault("add_mlp_bias", own.get("add_bias_linear", False))
    if "num_moe_experts" in own:
        own.setdefault("moe_ffn_hidden_size", own.get("ffn_hidden_size"))
    return checked(Architecture, own | {"other_fields": others}, key)


def adjust_architecture(pretrained: Architecture, given: Mapping[str, Any]) -> tuple[Architecture, list[str]]:
    """Applies the training-only fields to a pretrained model. Also lists the settings that its config overrides."""
    own, others = _split_fields(given)
    if pretrained.transformers:
        if key := next((name for name in (*TRAINING_ONLY, "layer_spec") if own.get(name)), None):
            raise UserError(
                f"{KEY}.{key} does not apply to the layers of `transformers`. Set model.config_overrides instead."
            )
        return pretrained, [f"{name}={value}" for name, value in (own | others).items()]
    if pretrained.other_fields.get("moe_router_enable_expert_bias") and _BIAS_RATE in others:
        rate = checked(NonNegative, others.pop(_BIAS_RATE), f"{KEY}.{_BIAS_RATE}")
        pretrained = replace(pretrained, other_fields=pretrained.other_fields | {_BIAS_RATE: rate})
    others = {name: value for name, value in others.items() if value != pretrained.other_fields.get(name)}
    overridden = [f"{name}={others.pop(name)}" for name in others.keys() & _SHAPE_FIELDS]
    if foreign := [*others, *own.keys() & {"layer_spec"}]:
        raise UserError(f"{KEY}.{foreign[0]} cannot be set for a pretrained model. Remove it, or set model.path=null.")
    requested = checked(Architecture, asdict(pretrained) | own, KEY)
    usable = [name for name in TRAINING_ONLY if pretrained.num_moe_experts or not name.startswith("moe_")]
    adjusted = replace(pretrained, **{name: getattr(requested, name) for name in usable})
    overridden += [f"{name}={own[name]}" for name in own if getattr(requested, name) != getattr(adjusted, name)]
    return adjusted, overridden


def _split_fields(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits settings into the fields of `Architecture` and Megatron's others. A null means the default."""
    own = {name: value for name, value in given.items() if value is not None}
    if factor := own.pop("seq_len_interpolation_factor", None):
        if "rope_scaling" in own:
            raise UserError(f"{KEY}: seq_len_interpolation_factor and rope_scaling both scale RoPE. Set only one.")
        own["rope_scaling"] = {"rope_type": "linear", "factor": factor}
    known = {spec.name for spec in fields(Architecture)} - {"other_fields", "transformers", "config_hash"}
    others = {}
    for name in [name for name in own if name not in known]:
        value = own.pop(name)
        reason = next((why for like, why in _UNSUPPORTED.items() if re.search(like, name)), None)
        if name not in _transformer_config_fields():
            valid = known | _transformer_config_fields() | {"seq_len_interpolation_factor"}
            raise UserError(unknown_key(f"{KEY}.{name}", valid, listed=False))
        if reason is None:
            others[name] = value
        elif str(value) not in _OFF:
            raise UserError(f"{KEY}.{name}={value} {reason}.")
    return own, others


@functools.cache
def _transformer_config_fields() -> set[str]:
    """The fields of `TransformerConfig`, parsed from its source: importing it would take ten seconds to find a typo."""
    folder = Path(str(distribution("megatron-core").locate_file("megatron/core")))
    files = folder / "model_parallel_config.py", folder / "transformer/transformer_config.py"
    nodes = (node for file in files for node in ast.parse(file.read_bytes()).body if isinstance(node, ast.ClassDef))
    lines = (line for node in nodes if node.name in ("ModelParallelConfig", "TransformerConfig") for line in node.body)
    return {ast.unparse(line.target) for line in lines if isinstance(line, ast.AnnAssign)}


def contradictions(model: Architecture) -> Iterator[str]:
    """Yields a message for each combination of fields that cannot be built or trained."""
    if model.transformers:
        return
    for name in "moe_layer_freq", "sliding_window_layers":
        entries = getattr(model, name)
        if isinstance(entries, tuple) and len(entries) != model.num_layers:
            yield f"{name} has {len(entries)} entries, but num_layers={model.num_layers}"
    for number in (number for override in model.heterogeneous_layers for number in override.layers):
        if number >= model.num_layers:
            yield f"heterogeneous_layers names layer {number}, but the last is {model.num_layers - 1}"
    for number in range(model.num_layers):
        layer = model.of_layer(number)
        heads = layer.num_attention_heads
        if heads % layer.num_query_groups:
            where = f" in layer {number}" if model.heterogeneous_layers else ""
            yield f"num_attention_heads={heads} is not a multiple of num_query_groups={layer.num_query_groups}{where}"
        if not heads and not layer.ffn_hidden_size:
            yield f"heterogeneous_layers leaves layer {number} with neither attention nor an MLP"

    if linear := model.linear_attention:
        if linear.num_value_heads % linear.num_key_heads:
            yield f"linear_attention.num_value_heads={linear.num_value_heads} is not a multiple of its num_key_heads"
        if max(linear.full_attention_layers, default=0) >= model.num_layers:
            yield f"linear_attention.full_attention_layers names a layer beyond the last, {model.num_layers - 1}"
    if model.global_attention and (model.global_attention.kv_channels % 2 or model.gated_attention):
        yield "global_attention needs an even kv_channels, and no gated_attention"
    if model.moe_normalizes_branches and model.other_fields.get("moe_shared_expert_gate"):
        yield "moe_normalizes_branches has no place for moe_shared_expert_gate"
    if model.qk_layernorm_across_heads and (model.normalization != "RMSNorm" or model.layernorm_zero_centered_gamma):
        yield "qk_layernorm_across_heads needs normalization=RMSNorm, and no layernorm_zero_centered_gamma"
    if model.position_embedding_type == "rope" and (model.rotary_size % 2 or not model.rotary_size):
        key = "qk_pos_emb_head_dim" if model.multi_latent_attention else "kv_channels"
        percent = f" times rotary_percent={model.rotary_percent}" if model.rotary_percent != 1 else ""
        yield f"{key}={getattr(model, key)}{percent} must be even"
    scaling = model.rope_scaling
    if scaling and scaling.rope_type == "longrope":
        frequencies = model.rotary_size // 2
        if not len(scaling.short_factor) == len(scaling.long_factor) == frequencies:
            yield f"longrope needs {frequencies} entries in both short_factor and long_factor"

    if scaling and scaling.rope_type == "llama3" and scaling.low_freq_factor >= scaling.high_freq_factor:
        yield "llama3 needs a low_freq_factor under its high_freq_factor"
    if not -model.vocab_size <= (model.padding_idx or 0) < model.vocab_size:
        yield f"padding_idx={model.padding_idx} is outside vocab_size={model.vocab_size}"

    if model.num_moe_experts:
        if model.moe_router_topk > model.num_moe_experts:
            yield f"moe_router_topk={model.moe_router_topk} is more than num_moe_experts={model.num_moe_experts}"
        if (
            model.moe_router_topk == 1
            and model.moe_router_score_function == "softmax"
            and not model.moe_router_pre_softmax
        ):
            yield "with moe_router_topk=1 the router learns nothing, unless moe_router_pre_softmax=true"
        if model.moe_pad_expert_input_to_capacity and not model.moe_expert_capacity_factor:
            yield "moe_pad_expert_input_to_capacity needs a moe_expert_capacity_factor"
        if model.other_fields.get("moe_router_enable_expert_bias") and model.moe_router_score_function != "sigmoid":
            yield "moe_router_enable_expert_bias needs moe_router_score_function=sigmoid"
        if model.add_mlp_bias and model.moe_shared_expert_intermediate_size:
            yield "shared experts have no biases. Set add_mlp_bias=false"


def _ineffective_settings(model: Architecture) -> Iterator[str]:
    """Yields a message for each setting that would be ignored."""
    for name in [*model.non_default_fields(), *model.other_fields]:
        for switch, pattern in _ONLY_WITH.items():
            if re.fullmatch(pattern, name) and not getattr(model, switch):
                yield f"{name} has no effect without {switch}"
        if re.fullmatch("rope_scaling|rotary_.*|no_rope_freq", name) and not model.rotary_size:
            yield f"{name} has no effect with position_embedding_type={model.position_embedding_type}"
        if model.multi_latent_attention and name in _NOT_IN_LATENT_ATTENTION:
            yield f"{name} has no effect with multi_latent_attention"
        if re.fullmatch("glu_linear_offset|activation_func_clamp_value", name) and not model.gated_linear_unit:
            yield f"{name} has no effect without gated_linear_unit"
    if model.moe_router_pre_softmax and model.moe_router_score_function == "sigmoid":
        yield "moe_router_pre_softmax has no effect with moe_router_score_function=sigmoid"
    if "moe_router_num_groups" in model.other_fields and "moe_router_group_topk" not in model.other_fields:
        yield "moe_router_num_groups has no effect without moe_router_group_topk"
    if _BIAS_RATE in model.other_fields and not model.other_fields.get("moe_router_enable_expert_bias"):
        yield f"{_BIAS_RATE} has no effect without moe_router_enable_expert_bias"
    if model.other_fields.get("moe_shared_expert_gate") and not model.moe_shared_expert_intermediate_size:
        yield "moe_shared_expert_gate has no effect without moe_shared_expert_intermediate_size"
    if model.qk_layernorm and model.other_fields.get("qk_l2_norm"):
        yield "qk_l2_norm and qk_layernorm both normalize queries and keys. Turn one off"
    if model.moe_aux_loss_coeff and model.moe_router_load_balancing_type == "none":
        yield "moe_aux_loss_coeff has no effect with moe_router_load_balancing_type=none"
