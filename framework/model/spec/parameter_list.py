"""Lists the parameters of a model of our own blocks, without building it."""

from framework.model.spec.architecture import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    HEAD_BIAS,
    LAYER_SCALAR,
    POSITIONS,
    Architecture,
)
from framework.model.spec.blocks import BlockSpec, blocks_of
from framework.model.spec.blocks.base import Parameters, norm_parameters, prefixed
from framework.model.spec.parameter import ROWS, ParameterSpec
from framework.model.spec.parameter_index import ParameterIndex


def can_list(model: Architecture) -> bool:
    """Whether `list_parameters` knows all that the model has. Any other needs `inspect_on_meta`."""
    return not (model.layer_spec or model.mtp_num_layers)


def list_parameters(model: Architecture) -> ParameterIndex:
    embedding = ParameterSpec((model.vocab_size, model.hidden_size), ROWS)
    specs = {EMBEDDING: embedding}
    general = model.transformers
    if general:
        specs |= prefixed("embedding", general.before.items())
    if model.position_embedding_type == "learned_absolute":
        specs[POSITIONS] = ParameterSpec((model.max_sequence_length, model.hidden_size))
    for number in range(model.num_layers):
        if model.has_layer_scalars:
            specs[f"decoder.layers.{number}.{LAYER_SCALAR}"] = ParameterSpec((1,), frozen=True, is_buffer=True)
        for block in blocks_of(model, number):
            specs |= prefixed(f"decoder.layers.{number}", _with_norms(block))
    if general:
        specs |= prefixed("decoder", general.after.items())
    else:
        specs |= norm_parameters(model, FINAL_NORM.removesuffix(".weight"), model.hidden_size)
    if not model.share_embeddings_and_output_weights:
        specs[HEAD] = embedding
    if general and general.has_head_bias:
        specs[HEAD_BIAS] = ParameterSpec((model.vocab_size,), ROWS)
    return ParameterIndex(model, specs)


def _with_norms(block: BlockSpec) -> Parameters:
    layer = block.layer
    if block.slot.pre_norm and layer.norm_position != "post":
        yield from norm_parameters(layer, block.slot.pre_norm, layer.hidden_size)
    yield from prefixed(block.slot.name, block.parameters())
    if layer.norm_position != "pre":
        yield from norm_parameters(layer, block.slot.post_norm, layer.hidden_size)
