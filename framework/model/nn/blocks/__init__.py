"""The modules of the blocks. Each has a spec of the same name in `model/spec/blocks/`."""

from collections.abc import Callable
from typing import Any

from megatron.core.transformer import ModuleSpec

from framework.model.nn.blocks import attention, experts, gated_delta_net, latent_attention, mlp, normed_experts
from framework.model.spec import blocks

MODULE_SPECS: dict[type[blocks.BlockSpec], Callable[[Any], ModuleSpec]] = {
    blocks.AttentionSpec: attention.module_spec,
    blocks.LatentAttentionSpec: latent_attention.module_spec,
    blocks.GatedDeltaNetSpec: gated_delta_net.module_spec,
    blocks.MLPSpec: mlp.module_spec,
    blocks.ExpertsSpec: experts.module_spec,
    blocks.NormedExpertsSpec: normed_experts.module_spec,
}
"""For each kind of block, the function that says how Megatron's `build_module` builds it."""
