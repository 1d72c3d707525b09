"""The kinds of block that a layer is made of. Each has a module of the same name in `model/nn/blocks/`."""

from framework.model.spec.architecture import Architecture
from framework.model.spec.blocks.attention import AttentionSpec
from framework.model.spec.blocks.base import BlockSpec
from framework.model.spec.blocks.experts import ExpertsSpec
from framework.model.spec.blocks.gated_delta_net import GatedDeltaNetSpec
from framework.model.spec.blocks.latent_attention import LatentAttentionSpec
from framework.model.spec.blocks.mlp import MLPSpec
from framework.model.spec.blocks.normed_experts import NormedExpertsSpec
from framework.model.spec.blocks.transformers_layer import TransformersLayerSpec

KINDS: tuple[type[BlockSpec], ...] = (
    AttentionSpec,
    LatentAttentionSpec,
    GatedDeltaNetSpec,
    MLPSpec,
    ExpertsSpec,
    NormedExpertsSpec,
    TransformersLayerSpec,
)
"""In the order in which a layer runs them."""


def blocks_of(model: Architecture, layer: int) -> list[BlockSpec]:
    """The blocks of the layer with this index."""
    sizes = model.of_layer(layer)
    return [kind(sizes) for kind in KINDS if kind.is_in(sizes)]


def all_blocks(model: Architecture) -> list[BlockSpec]:
    """The blocks of all layers, with those of multi-token prediction."""
    return [block for layer in range(model.num_layers + model.mtp_num_layers) for block in blocks_of(model, layer)]
