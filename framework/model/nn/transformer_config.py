"""Converts an `Architecture` to Megatron's `TransformerConfig`."""

import functools
import typing
from dataclasses import dataclass, field, fields
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.distributed import ProcessGroup

from framework.config.components import checked
from framework.errors import UserError
from framework.model.spec.architecture import Architecture
from framework.model.spec.validation import KEY

_OWN = {"mtp_num_layers", "multi_latent_attention", "init_method", "output_layer_init_method", "embedding_init_method"}
"""The fields of both classes that Horseshoe implements itself, and hides from Megatron."""
_IMPLEMENTED = {
    *("softmax_scale", "qk_l2_norm", "attention_output_gate", "no_rope_freq"),
    *("glu_linear_offset", "activation_func_clamp_value"),
    *("moe_router_num_groups", "moe_router_group_topk", "moe_router_topk_scaling_factor"),
    *("moe_router_enable_expert_bias", "moe_router_bias_update_rate", "moe_shared_expert_gate"),
}
"""The `other_fields` that our layers implement."""


def _squared_relu(inputs: Tensor) -> Tensor:
    return F.relu(inputs).square()


def _quick_gelu(inputs: Tensor) -> Tensor:
    return inputs * torch.sigmoid(1.702 * inputs)


_ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "quick_gelu": _quick_gelu,
    "relu": F.relu,
    "squared_relu": _squared_relu,
}


def transformer_config(
    architecture: Architecture, tp: int, sequence_parallel: bool, dtype: torch.dtype
) -> TransformerConfig:
    shared = {spec.name for spec in fields(TransformerConfig)} - _OWN
    arguments = {name: value for name, value in vars(architecture).items() if name in shared} | {
        "activation_func": _ACTIVATIONS[architecture.activation_func],
        "tensor_model_parallel_size": tp,
        "expert_tensor_parallel_size": 1,  # Experts are passed their process group.
        "sequence_parallel": sequence_parallel,
        "attention_output_gate": architecture.gated_attention,  # for the size of `linear_qkv`
        "params_dtype": dtype,
        "use_cpu_initialization": True,
        "perform_initialization": False,
        "cuda_graph_scope": [],  # Megatron's default causes a deprecation warning.
    }
    arguments["num_query_groups"] = _query_groups(architecture)
    try:
        config = TransformerConfig(**arguments | _other_fields(architecture, TransformerConfig(**arguments)))
    except (AssertionError, ValueError) as error:
        raise UserError(f"{KEY}: megatron-core refuses it: {error}") from None
    if groups := config.moe_router_group_topk:
        most = groups * config.num_moe_experts // config.moe_router_num_groups
        if not groups <= config.moe_router_topk <= most:
            raise UserError(f"{KEY}: moe_router_topk={config.moe_router_topk} experts do not fit {groups} groups.")
    return config


@dataclass
class LayerConfig(TransformerConfig):
    """The config of one layer's modules: Megatron's with that layer's sizes, and what our blocks need besides."""

    architecture: Architecture = field(kw_only=True)
    """With this layer's sizes."""
    layer_index: int = field(kw_only=True)
    tp_group: ProcessGroup = field(kw_only=True)
    ep_group: ProcessGroup = field(kw_only=True)

    @classmethod
    def of(cls, model: TransformerConfig, layer: Architecture, index: int, pg_collection: Any) -> "LayerConfig":
        arguments = {each.name: getattr(model, each.name) for each in fields(model)}
        arguments |= {"ffn_hidden_size": layer.ffn_hidden_size, "kv_channels": layer.kv_channels}
        if index >= layer.num_layers:  # The list has no entries for the layers of multi-token prediction.
            arguments["no_rope_freq"] = None
        if layer.num_attention_heads:
            arguments |= {"num_attention_heads": layer.num_attention_heads, "num_query_groups": _query_groups(layer)}
        groups = {"tp_group": pg_collection.tp, "ep_group": pg_collection.ep}
        return cls(**arguments, **groups, architecture=layer, layer_index=index)


def _query_groups(layer: Architecture) -> int:
    return layer.num_attention_heads if layer.multi_latent_attention else layer.num_query_groups


def _other_fields(architecture: Architecture, defaults: TransformerConfig) -> dict[str, Any]:
    annotations = typing.get_type_hints(TransformerConfig) if architecture.other_fields else {}
    others = {}
    for name, value in architecture.other_fields.items():
        others[name] = checked(annotations[name], value, f"{KEY}.{name}")
        if name not in _IMPLEMENTED and others[name] != getattr(defaults, name) and not architecture.layer_spec:
            raise UserError(
                f"{KEY}.{name}={value} is not implemented by Horseshoe's layers. A layer_spec of your own may read it."
            )
    return others
