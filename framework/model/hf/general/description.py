"""Describes a model of `transformers` at any size, given an observation of its small copy. It allocates no weights."""

import json
import re
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from framework.model.hf.general.observation import NotAdmitted, Observation
from framework.model.hf.general.small_copy import is_random
from framework.model.nn.skeleton import Inputs, Skeleton, build_model, owner_of
from framework.model.spec.architecture import Architecture
from framework.model.spec.parameter import ParameterSpec
from framework.model.spec.transformers_model import TransformersLayer, TransformersModel, is_router

_CONTEXT_KEYS = "max_position_embeddings", "max_seq_len"
_NO_LIMIT = 2**24
_TOP_K_KEYS = "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"
_SMALL_LOGIT = 2.0**-12
_LARGE_LOGIT = 2.0**40


def describe(config: str, seen: Observation) -> Architecture:
    """Its layers take one sample at a time, and have no measured costs yet."""
    model = build_model(config, "meta")
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    is_tied = embedding.weight is head.weight
    if is_tied and head.bias is not None:
        raise NotAdmitted("its head is tied to the embedding, and has a bias")
    specs = _parameters(model, seen)

    def within(prefix: str) -> dict[str, ParameterSpec]:
        return {name.removeprefix(prefix): specs.pop(name) for name in list(specs) if name.startswith(prefix)}

    layers = tuple(TransformersLayer(within(f"{seen.layers_path}.{n}."), count) for n, count in seen.outputs.items())
    facts = TransformersModel(
        config,
        seen.embedding_path,
        seen.layers_path,
        seen.head_path,
        before={name: spec for name, spec in specs.items() if seen.is_before(name)},
        layers=layers,
        after={name: spec for name, spec in specs.items() if not seen.is_before(name)},
        stream_shape=(),
        has_head_bias=head.bias is not None,
        experts_per_token=_first_number(model.config, _TOP_K_KEYS) or 0,
        length_limits=_length_limits(model.config),
    )
    skeleton = Skeleton(facts, (), torch.float32, torch.device("cpu"))
    inputs = blank_inputs(2, embedding.embedding_dim)
    (first,) = skeleton.layer_calls(inputs, "eager", 1)
    scale, softcap = _logit_function(skeleton, inputs)
    if scale != 1 and facts.has_head_bias:
        raise NotAdmitted("it scales logits that have a bias")
    width = embedding.embedding_dim
    return Architecture(
        num_layers=len(layers),
        hidden_size=width,
        ffn_hidden_size=width,
        num_attention_heads=1,
        num_query_groups=1,
        kv_channels=64,
        vocab_size=embedding.num_embeddings,
        max_sequence_length=min(_first_number(model.config, _CONTEXT_KEYS) or _NO_LIMIT, _NO_LIMIT),
        share_embeddings_and_output_weights=is_tied,
        layernorm_epsilon=1e-6,
        init_method_std=0.02,
        rotary_base=1.0,
        position_embedding_type="none",
        padding_idx=embedding.padding_idx,
        logits_scaling=_rounded(1 / scale),
        final_logit_softcapping=softcap,
        transformers=replace(
            facts,
            stream_shape=tuple(first.hidden_states.shape[2:]),
            is_random=is_random(json.loads(model.config.to_json_string(use_diff=False))),
        ),
    )


def blank_inputs(tokens: int, width: int) -> Inputs:
    return Inputs(torch.zeros(tokens, dtype=torch.int64), torch.zeros(tokens, width), torch.arange(tokens))


def _parameters(model: Any, seen: Observation) -> dict[str, ParameterSpec]:
    """All the tensors that files hold, but for those of the embedding and the head."""
    tensors = model.state_dict(keep_vars=True)
    for name in f"{seen.embedding_path}.weight", f"{seen.head_path}.weight", f"{seen.head_path}.bias":
        tensors.pop(name, None)
    uses = Counter(tensors.values())
    specs = {}
    for name, tensor in tensors.items():
        if uses[tensor] > 1:
            raise NotAdmitted(f"it uses {name} under several names")
        if not tensor.is_floating_point():
            raise NotAdmitted(f"its {name} holds no real numbers")
        is_buffer = not isinstance(tensor, nn.Parameter)
        spec = ParameterSpec(tuple(tensor.shape) or (1,), frozen=not seen.trains(name), is_buffer=is_buffer)
        if any(re.search(pattern, name) for pattern in model._keep_in_fp32_modules_strict or ()):
            spec = replace(spec, stays_fp32=True)
        module, _ = owner_of(model, name)
        path = name.rpartition(".")[0]
        is_linear = type(module) is nn.Linear and name.startswith(f"{seen.layers_path}.")
        in_router = any(map(is_router, path.split(".")))
        if is_linear and seen.trains(name) and not in_router and not _may_be_bypassed(model, path, seen):
            spec = replace(spec, projections={path.rpartition(".")[2]: spec.shape[0]})
        specs[name] = spec
    return specs


def _may_be_bypassed(model: Any, linear: str, seen: Observation) -> bool:
    """Mamba's fused kernel reads `out_proj` too, so `peft` refuses an adapter there. Its mixer is known by its `D`."""
    parent, attribute = owner_of(model, linear)
    ends_mamba = attribute == "out_proj" and hasattr(parent, "D")
    return ends_mamba or seen.is_read(f"{linear}.weight") or seen.is_read(f"{linear}.bias")


def _logit_function(skeleton: Skeleton, inputs: Inputs) -> tuple[float, float | None]:
    """Finds the factor and the soft cap that the model applies to the outputs of its head."""

    def applied(values: Tensor) -> Tensor:
        skeleton.head.forward = lambda hidden: values.expand(1, len(inputs.tokens), -1).clone()
        return skeleton.logits(inputs, "eager")[0, 0]

    given = torch.linspace(-50, 50, skeleton.head.out_features)
    scale = float(applied(torch.full_like(given, _SMALL_LOGIT))[0]) / _SMALL_LOGIT
    bound = float(applied(torch.full_like(given, _LARGE_LOGIT))[0])
    softcap = _rounded(bound) if bound < 0.5 * scale * _LARGE_LOGIT else None
    expected = softcap * (scale * given / softcap).tanh() if softcap else scale * given
    found = applied(given)
    if not (scale > 0 and found.shape == given.shape and torch.allclose(found, expected, atol=1e-5)):
        raise NotAdmitted("it does more to its logits than scale and cap them")
    return _rounded(scale), softcap


def _rounded(number: float) -> float:
    """Machines may differ in the last digit of fp32, and two sites must describe a model alike."""
    return float(f"{number:.6g}")


def _length_limits(config: Any) -> tuple[int, ...]:
    """Beyond LongRoPE's original context, all of a sample's tokens get other angles."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [rope, *(each for each in rope.values() if isinstance(each, dict))]
    return tuple(kind["original_max_position_embeddings"] for kind in kinds if kind.get("rope_type") == "longrope")


def _first_number(config: Any, keys: tuple[str, ...]) -> int | None:
    values = (getattr(config, key, None) for key in keys)
    return next((value for value in values if isinstance(value, int) and value > 0), None)
