"""Takes the inventory of an architecture that no family has, by building it without memory."""

from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.attention import Attention
from megatron.core.transformer.mlp import MLP
from torch import nn

from framework.errors import UserError
from framework.model.nn.chunk import Chunk, ChunkOptions
from framework.model.nn.experts import Experts
from framework.model.nn.latent_attention import LatentAttention
from framework.model.nn.vocab_embedding import VocabEmbedding
from framework.model.spec.architecture import HEAD, Architecture, StageLayers, layer_of
from framework.model.spec.parameter_index import COLUMNS, ROWS, ParameterIndex, ParameterSpec
from framework.model.spec.validation import KEY

_ALONE: Any = SimpleNamespace(size=lambda: 1, rank=lambda: 0)
"""Building asks no more than this of a process group."""
_SPLIT_BLOCKS = Attention, LatentAttention, MLP, Experts


def inspect_on_meta(architecture: Architecture) -> ParameterIndex:
    model = _build(architecture)
    if buffer := next((name for name, _ in model.named_buffers()), None):
        raise UserError(
            f"{KEY}.layer_spec={architecture.layer_spec} has the buffer {buffer}. Only parameters are kept."
        )
    blocks = tuple(f"{path}." for path, module in model.named_modules() if isinstance(module, _SPLIT_BLOCKS))
    weights = {}
    for name, parameter in model.named_parameters():
        module, index = model.get_submodule(name.rpartition(".")[0]), layer_of(name)
        layer = architecture.of_layer(architecture.num_layers if index is None else index)
        if not parameter.ndim:
            raise UserError(
                f"{KEY}.layer_spec={architecture.layer_spec} has the scalar {name}. Give it the shape (1,)."
            )
        split = _split(module, parameter)
        # The bias of a layer that is split by columns is added to the sum of the ranks' parts.
        partial = split is None and name.startswith(blocks) and not isinstance(module, RowParallelLinear)
        weights[name] = ParameterSpec.named(name, tuple(parameter.shape), split, layer, partial)
    if architecture.share_embeddings_and_output_weights:
        del weights[HEAD]
    return ParameterIndex(architecture, weights)


def _build(architecture: Architecture) -> Chunk:
    whole, options = (
        StageLayers(range(architecture.num_layers), True, True),
        ChunkOptions(torch.device("cpu"), _ALONE, _ALONE),
    )
    with torch.device("meta"):
        return Chunk(architecture, whole, options)


def _split(module: nn.Module, parameter: nn.Parameter) -> int | None:
    if isinstance(module, ColumnParallelLinear | VocabEmbedding):
        return ROWS
    return COLUMNS if isinstance(module, RowParallelLinear) and parameter.ndim == 2 else None
