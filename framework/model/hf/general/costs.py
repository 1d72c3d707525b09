"""Measures what each layer of a full-sized model saves and attends to, by running it on the meta device."""

import contextlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from framework.model.hf.general.description import blank_inputs
from framework.model.nn.blocks.transformers_layer import PACKED, attending
from framework.model.nn.skeleton import LayerCall, Skeleton
from framework.model.spec.architecture import Architecture
from framework.model.spec.transformers_model import TransformersLayer

_TOKENS = 512
"""The length of the measured sample. Eager attention saves more for each token of a longer one."""
_DTYPE = torch.bfloat16
_COPIES_IF_UNMEASURED = 4
"""A layer whose control flow needs values is taken to save so many times the inputs and outputs of its matrices."""


def with_costs(architecture: Architecture) -> Architecture:
    """Also takes the heads of the first packed layer, with which a run checks its attention kernels."""
    facts = architecture.transformers
    assert facts is not None
    skeleton = Skeleton(facts, (), torch.float32, torch.device("cpu"))
    skeleton.layers.to(_DTYPE)
    inputs = blank_inputs(_TOKENS, architecture.hidden_size)
    calls: dict[str, list[LayerCall]] = {}
    for attention in PACKED, facts.attention:
        with contextlib.suppress(Exception):  # A model that takes no attention of ours may fail in any way.
            found = skeleton.layer_calls(inputs, attention, len(facts.layers))
            calls[attention] = tree_map_only(Tensor, _on_meta, found)

    layers = []
    heads: dict[str, Any] = {}
    saved: dict[str, float] = {}
    for index, layer in enumerate(facts.layers):
        call = calls[PACKED][index] if PACKED in calls else None
        if call and (sizes := _attention_sizes(skeleton, index, call)):
            query, key, value, window = sizes
            layer = replace(layer, attention_width=query[1] * (query[3] + value[3]), window=window)
            if layer.is_packed and not heads:
                heads = {"num_attention_heads": query[1], "num_query_groups": key[1], "kv_channels": query[3]}
        if repr(layer) not in saved:
            attention = PACKED if layer.is_packed else facts.attention
            try:
                saved[repr(layer)] = _saved_activations(skeleton, index, calls[attention][index], attention)
            except Exception:  # The meta device has no values, and lacks some operations.
                saved[repr(layer)] = _estimate(layer, facts.experts_per_token)
        layers.append(replace(layer, saved_activations=saved[repr(layer)]))
    return replace(architecture, transformers=replace(facts, layers=tuple(layers)), **heads)


def _on_meta(tensor: Tensor) -> Tensor:
    return tensor.to("meta", _DTYPE if tensor.is_floating_point() else None)


def _attention_sizes(skeleton: Skeleton, index: int, call: LayerCall) -> tuple | None:
    """The shapes of a layer's queries, keys and values, and its window."""
    found = []

    def note(query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **_: Any) -> Tensor:
        found.append((query.shape, key.shape, value.shape, getattr(attention_mask, "window", None)))
        raise StopIteration

    modules = skeleton.layers[index].modules()
    if any("attention" in type(module).__name__.lower() for module in modules):
        with contextlib.suppress(Exception), attending(note), torch.no_grad():
            skeleton.call_layer(index, call.hidden_states, call, PACKED)
    return found[0] if found else None


def _saved_activations(skeleton: Skeleton, index: int, call: LayerCall, attention: str) -> float:
    """For one token, in elements of 16 bits."""
    weights = {weight.untyped_storage() for weight in skeleton.layers[index].parameters()}
    storages = set()

    def note(tensor: Tensor) -> Tensor:
        storages.add(tensor.untyped_storage())
        return tensor

    def attend(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        output = query.new_empty(1, _TOKENS, query.shape[1], value.shape[3], requires_grad=True)
        storages.update(each.untyped_storage() for each in (query, key, value, output))
        return output

    def fused_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        return attend(query, key, value).transpose(1, 2)

    hidden = call.hidden_states.detach().requires_grad_().clone()
    fused = _Replacing(torch.nn.functional.scaled_dot_product_attention, fused_attention)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), attending(attend), fused:
        skeleton.call_layer(index, hidden, call, attention)
    return sum(storage.nbytes() for storage in storages - weights) / _DTYPE.itemsize / _TOKENS


class _Replacing(torch.overrides.TorchFunctionMode):
    """On the meta device, SDPA would save every score."""

    def __init__(self, function: Any, replacement: Any) -> None:
        super().__init__()
        self._replacements = {function: replacement}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._replacements.get(func, func)(*args, **(kwargs or {}))


def _estimate(layer: TransformersLayer, experts_per_token: int) -> float:
    shapes = [spec.shape for spec in layer.parameters.values() if len(spec.shape) > 1]
    features = sum(sum(shape[-2:]) * (max(1, experts_per_token) if len(shape) > 2 else 1) for shape in shapes)
    return _COPIES_IF_UNMEASURED * features
