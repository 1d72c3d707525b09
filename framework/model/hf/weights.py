"""Initial weights, read from Hugging Face's safetensors files or drawn at random."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from framework.errors import UserError
from framework.model.hf.families import tensor_names
from framework.model.hf.source import ModelSource
from framework.model.ops.fused_weights import fuse
from framework.model.ops.randomness import generator
from framework.model.spec.architecture import EMBEDDING, HEAD, Architecture
from framework.model.spec.parameter_index import ParameterSpec

Initializer = Callable[[str], Tensor]
"""Returns the full, unsharded initial value of the parameter with this global name."""

_LOCAL_B_STD = 1e-4


def initializer(source: ModelSource, files: Mapping[str, Path] | None, seed: int) -> Initializer:
    """Returns an `Initializer` that reads tensors on demand. Adapters, and without `files` all weights, are random."""
    tensors = source.base_tensors()

    def initial(name: str) -> Tensor:
        spec, random = source.param_index[name], generator(torch.device("cpu"), seed, name)
        if spec.lora_matrix:
            return _draw_adapter(spec, random)
        if files is None:
            return _draw(name, spec.shape, source.architecture, random)
        return fuse([_read(files, tensor) for tensor in tensors[name]], spec.groups)

    return initial


def _draw(name: str, shape: tuple[int, ...], model: Architecture, random: torch.Generator) -> Tensor:
    if len(shape) < 2:
        zero = name.endswith("bias") or (model.layernorm_zero_centered_gamma and name.endswith("norm.weight"))
        return torch.zeros(shape) if zero else torch.ones(shape)
    method, std = model.init_method, model.init_method_std
    if name.startswith("embedding."):
        method, std = model.embedding_init_method or method, model.embedding_init_method_std or std
    elif name.endswith(("linear_proj.weight", "linear_fc2.weight")):
        method = model.output_layer_init_method or method
    if method == "xavier_uniform":
        return torch.nn.init.xavier_uniform_(torch.empty(shape), generator=random)
    depth = math.sqrt(2 * model.num_layers) if method == "scaled_normal" else 1
    return torch.randn(shape, generator=random) * (std / depth)


def _draw_adapter(spec: ParameterSpec, random: torch.Generator) -> Tensor:
    """Initializes a LoRA matrix as `peft` does, except that Oja's rule needs a B that is not zero."""
    if spec.lora_matrix == "A":
        return torch.empty(spec.shape).uniform_(-1, 1, generator=random) / math.sqrt(spec.shape[1])
    if spec.learns == "locally":
        return torch.randn(spec.shape, generator=random) * _LOCAL_B_STD
    return torch.zeros(spec.shape)


def check_weights(source: ModelSource, files: Mapping[str, Path]) -> None:
    """Checks the files' tensor shapes against the config, and that a stored copy of a tied head is the embedding."""
    for name, tensors in source.base_tensors().items():
        spec = source.param_index[name]
        for tensor, rows in zip(tensors, spec.projections.values() or spec.shape[:1], strict=True):
            with safe_open(files[tensor], framework="pt") as file:
                if (found := file.get_slice(tensor).get_shape()) != (expected := [rows, *spec.shape[1:]]):
                    raise UserError(
                        f"{tensor} in {files[tensor]} has the shape {found}, but config.json calls for {expected}."
                    )
    (embedding,), (head,) = (tensor_names(name, source.param_index[EMBEDDING]) for name in (EMBEDDING, HEAD))
    has_copy = source.architecture.share_embeddings_and_output_weights and head in files
    if has_copy and not torch.equal(_read(files, embedding), _read(files, head)):
        raise UserError(
            f"model.path={source.path} says tie_word_embeddings, but its {head} differs from the embedding. "
            "Set that key to false in its config.json."
        )


def _read(files: Mapping[str, Path], tensor: str) -> Tensor:
    with safe_open(files[tensor], framework="pt") as file:
        return file.get_tensor(tensor)
