"""Converts a parameter's value to and from the tensors that Hugging Face's files hold."""

from collections.abc import Sequence

import torch
from safetensors import safe_open
from torch import Tensor

from framework.model.hf.family import StoredTensor
from framework.model.hf.repository import TensorFile
from framework.model.ops.fused_weights import fuse, split
from framework.model.spec.parameter import ParameterSpec


def read_tensor(tensor: TensorFile, index: int | None = None) -> Tensor:
    """Reads a tensor, or only one `index` of its first axis."""
    with safe_open(tensor.path, framework="pt") as file:
        return file.get_tensor(tensor.key) if index is None else file.get_slice(tensor.key)[index]


def from_stored(tensors: Sequence[Tensor], spec: ParameterSpec, stored: StoredTensor) -> Tensor:
    """Joins a parameter's stored tensors into its value. For fused experts, pass the slice of one expert."""
    matrices = [tensor.T if stored.transposed else tensor for tensor in tensors]
    if len(matrices) < len(spec.projections):
        whole = matrices[0]
        matrices = [whole[::2], whole[1::2]] if stored.interleaved else list(whole.split([*spec.projections.values()]))
    return fuse(matrices, spec.groups)


def to_stored(value: Tensor, spec: ParameterSpec, stored: Sequence[StoredTensor]) -> list[Tensor]:
    """The inverse of `from_stored`."""
    matrices = split(value, spec)
    if len(stored) < len(matrices):
        matrices = [torch.stack(matrices, dim=1).flatten(0, 1) if stored[0].interleaved else torch.cat(matrices)]
    return [matrix.T if stored[0].transposed else matrix for matrix in matrices]
