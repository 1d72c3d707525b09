"""Lists the parameters of any architecture, also with layers of a user's, by building it on the meta device."""

from dataclasses import replace

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.attention import Attention
from megatron.core.transformer.mlp import MLP
from torch import nn

from framework.errors import UserError
from framework.model.nn.block import Block
from framework.model.nn.chunk import ChunkOptions
from framework.model.nn.megatron_chunk import MegatronChunk
from framework.model.nn.norms import HeadsRMSNorm
from framework.model.nn.vocab_embedding import VocabEmbedding
from framework.model.spec.architecture import HEAD, LAYER_SCALAR, Architecture, StageLayers, layer_of
from framework.model.spec.blocks import KINDS
from framework.model.spec.blocks.experts import EXPERTS, ROUTER
from framework.model.spec.blocks.normed_experts import OUTPUT_NORMS
from framework.model.spec.parameter import COLUMNS, ROWS, ParameterSpec
from framework.model.spec.parameter_index import ParameterIndex
from framework.model.spec.validation import KEY

_TENSOR_PARALLEL_REGIONS = Block, Attention, MLP


def inspect_on_meta(architecture: Architecture) -> ParameterIndex:
    options = ChunkOptions.of_one_process(torch.device("cpu"))
    with torch.device("meta"):
        model = MegatronChunk(architecture, StageLayers(range(architecture.num_layers), True, True), options)
    setting = f"{KEY}.layer_spec={architecture.layer_spec}"
    if buffer := next((name for name, _ in model.named_buffers()), None):
        raise UserError(f"{setting} has the buffer {buffer}. Only parameters are supported.")
    regions = tuple(f"{path}." for path, each in model.named_modules() if isinstance(each, _TENSOR_PARALLEL_REGIONS))
    specs = {}
    for name, parameter in model.named_parameters():
        if not parameter.ndim:
            raise UserError(f"{setting} has the scalar {name}. Give it the shape (1,).")
        path = name.rpartition(".")[0]
        module = model.get_submodule(path)
        split = _sharded_axis(module, parameter)
        # A row-parallel layer adds its bias after the sum over the ranks, unless it is an expert's.
        is_complete = (isinstance(module, RowParallelLinear) and EXPERTS not in name) or path.endswith(OUTPUT_NORMS)
        partial = split is None and name.startswith(regions) and not is_complete
        spec = ParameterSpec(tuple(parameter.shape), split, partial)
        if name.endswith(f"{ROUTER}.expert_bias"):
            spec = replace(spec, learns="balancing")
        if name.endswith(f".{LAYER_SCALAR}"):
            spec = replace(spec, frozen=True, is_buffer=True)
        # A user's linear layer that is named as one of ours holds the same projections.
        index = layer_of(name)
        layer = architecture.of_layer(architecture.num_layers if index is None else index)
        for kind in KINDS:
            spec = kind(layer).with_projections(path.rpartition(".")[2], spec)
        specs[name] = spec
    if architecture.share_embeddings_and_output_weights:
        del specs[HEAD]
    return ParameterIndex(architecture, specs)


def _sharded_axis(module: nn.Module, parameter: nn.Parameter) -> int | None:
    """A module that is no linear layer lists in `sharded_rows` the parameters that tensor parallelism shards."""
    is_listed = any(parameter is getattr(module, name) for name in getattr(module, "sharded_rows", ()))
    if is_listed or isinstance(module, ColumnParallelLinear | VocabEmbedding | HeadsRMSNorm):
        return ROWS
    return COLUMNS if isinstance(module, RowParallelLinear) and parameter.ndim == 2 else None
