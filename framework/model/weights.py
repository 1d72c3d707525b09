"""Where initial weights come from, and how our fused tensors relate to Hugging Face's."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from framework.errors import UserError
from framework.model.architecture import EMBEDDING, HEAD, Architecture
from framework.model.randomness import generator
from framework.model.source import ModelSource

Initializer = Callable[[str, torch.Size], Tensor]
"""Gives the whole value of the parameter with this global name and shape."""


def initializer(source: ModelSource, files: Mapping[str, Path] | None, seed: int) -> Initializer:
    """Reads only the tensors that it is asked for. Without `files`, it draws them at random."""

    def draw(name: str, shape: torch.Size) -> Tensor:
        if len(shape) == 1:
            return torch.zeros(shape) if name.endswith(".bias") else torch.ones(shape)
        return (
            torch.randn(shape, generator=generator(torch.device("cpu"), seed, name))
            * source.architecture.init_method_std
        )

    def read(name: str, shape: torch.Size) -> Tensor:
        assert files is not None
        return fuse(name, [_read(files, tensor) for tensor in source.family.tensor_names(name)], source.architecture)

    return draw if files is None else read


def check_weights(source: ModelSource, files: Mapping[str, Path]) -> None:
    """Holds the files' headers against the config. It reads tensors only where a tied head has a copy."""
    architecture = source.architecture
    for name in source.family.parameter_names(architecture):
        expected = split(name, torch.empty(architecture.shape(name), device="meta"), architecture)
        for tensor, like in zip(source.family.tensor_names(name), expected, strict=True):
            with safe_open(files[tensor], framework="pt") as file:
                if (found := file.get_slice(tensor).get_shape()) != list(like.shape):
                    raise UserError(
                        f"{tensor} in {files[tensor]} has the shape {found}, but config.json calls for "
                        f"{list(like.shape)}."
                    )
    (embedding,), (head,) = map(source.family.tensor_names, (EMBEDDING, HEAD))
    has_copy = architecture.share_embeddings_and_output_weights and head in files
    if has_copy and not torch.equal(_read(files, embedding), _read(files, head)):
        raise UserError(
            f"model.path={source.path} says tie_word_embeddings, but its {head} differs from the embedding. "
            "Set that key to false in its config.json."
        )


def _read(files: Mapping[str, Path], tensor: str) -> Tensor:
    with safe_open(files[tensor], framework="pt") as file:
        return file.get_tensor(tensor)


def fuse(name: str, parts: Sequence[Tensor], architecture: Architecture) -> Tensor:
    """Joins Hugging Face's tensors into the parameter `name`."""
    if len(parts) == 1:
        return parts[0]
    groups, _ = _rows(name, architecture)
    return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)


def split(name: str, value: Tensor, architecture: Architecture) -> list[Tensor]:
    """The inverse of `fuse`."""
    groups, sizes = _rows(name, architecture)
    return [part.flatten(0, 1) for part in value.unflatten(0, (groups, -1)).split(sizes or len(value), dim=1)]


def _rows(name: str, architecture: Architecture) -> tuple[int, list[int]]:
    """A fused tensor is a number of groups, each of which has so many rows of each part in turn."""
    if ".linear_qkv." in name:
        groups, head = architecture.num_query_groups, architecture.kv_channels
        return groups, [architecture.query_size // groups, head, head]
    if ".linear_fc1." in name:
        return 1, [architecture.ffn_hidden_size] * 2
    return 1, []
