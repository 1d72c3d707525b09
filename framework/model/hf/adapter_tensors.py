"""Converts adapters' parameters to and from the `peft` library's tensors, and merges them into the base weights."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from framework.model.hf.conversion import from_stored, to_stored
from framework.model.hf.family import ModelFamily, StoredTensor
from framework.model.ops.fused_weights import fuse, split
from framework.model.spec.blocks.experts import expert_of
from framework.model.spec.parameter_index import ParameterIndex
from framework.model.spec.peft import Adapter, adapter_scale, adapters_of


def from_peft(tensor: Tensor, name: str, param_index: ParameterIndex, family: ModelFamily) -> Tensor:
    """Converts a tensor of `peft`'s to the LoRA matrix `name`.

    For experts, `tensor` has the matrices of the whole layer. The A's are ordered by expert, and the B's by rank.
    """
    spec = param_index[name]
    expert = expert_of(name)
    count = param_index.architecture.num_moe_experts or 1
    if spec.lora_matrix == "A":
        return tensor if expert is None else tensor.chunk(count)[expert]
    return from_stored([tensor if expert is None else tensor[:, expert::count]], spec, _layout(name, family))


def to_peft(values: Sequence[Tensor], name: str, param_index: ParameterIndex, family: ModelFamily) -> Tensor:
    """The inverse of `from_peft`, given the matrix of each expert, or the only matrix."""
    spec = param_index[name]
    if spec.lora_matrix == "A":
        return torch.cat(list(values))
    return torch.stack([to_stored(value, spec, [_layout(name, family)])[0] for value in values], dim=2).flatten(1)


def _layout(name: str, family: ModelFamily) -> StoredTensor:
    return StoredTensor(name, interleaved=family.fuses_experts and expert_of(name) is not None)


def merge(value: Tensor, name: str, param_index: ParameterIndex, matrix: Callable[[str], Tensor]) -> Tensor:
    """Adds to the parameter `name` the product of each of its adapters, whose matrices `matrix` returns."""

    def merged(weight: Tensor, adapter: Adapter) -> Tensor:
        a = matrix(adapter.a).float()
        b = matrix(adapter.b).float()
        return torch.addmm(weight.float(), b, a, alpha=adapter_scale(param_index[adapter.a]))

    adapters = {adapter.projection: adapter for adapter in adapters_of(param_index, name)}
    if not adapters:
        return value
    if None in adapters:
        return merged(value, adapters[None])
    spec = param_index[name]
    parts = zip(spec.projections, split(value.float(), spec), strict=True)
    return fuse([merged(part, adapters[key]) if key in adapters else part for key, part in parts], spec.groups)
