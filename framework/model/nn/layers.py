"""The transformer layer, which runs its blocks on the residual stream, and the `ModuleSpec` that describes it."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from megatron.core.transformer import ModuleSpec, TransformerConfig, build_module
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules
from torch import Tensor, nn

from framework.config.components import imported
from framework.errors import UserError
from framework.model.nn.block import Block
from framework.model.nn.blocks import MODULE_SPECS
from framework.model.nn.core_attention import PackedAttention, PackedSeqParams
from framework.model.nn.microbatch import Microbatch, UsesMicrobatch
from framework.model.nn.norms import NORMS, Norm
from framework.model.nn.stage_layer import StageLayer
from framework.model.nn.transformer_config import LayerConfig
from framework.model.ops.randomness import generator
from framework.model.spec.architecture import Architecture
from framework.model.spec.blocks import blocks_of
from framework.model.spec.validation import KEY


class Layer(StageLayer):
    """A transformer layer from Megatron's `TransformerLayerSubmodules`, with sizes of its own and seeded dropout.

    Megatron's `TransformerLayer` would take the host longer to call than a GPU takes for a small microbatch.
    """

    def __init__(
        self,
        config: TransformerConfig,
        submodules: TransformerLayerSubmodules,
        layer: Architecture,
        index: int,
        pg_collection: Any,
    ) -> None:
        super().__init__(index)
        if submodules.cross_attention is not IdentityOp:
            raise UserError(f"{KEY}.layer_spec sets cross_attention, but a layer has only self_attention and mlp.")
        self.config = config = LayerConfig.of(config, layer, index, pg_collection)
        self.layer_number = index + 1

        def norm(spec: Any) -> Any:
            return build_module(spec, config=config, hidden_size=layer.hidden_size, eps=layer.layernorm_epsilon)

        self.input_layernorm = norm(submodules.input_layernorm)
        self.self_attention = build_module(
            submodules.self_attention, config=config, layer_number=self.layer_number, pg_collection=pg_collection
        )
        self.pre_mlp_layernorm = norm(submodules.pre_mlp_layernorm)
        mlp_config = replace(config, add_bias_linear=layer.add_mlp_bias)
        self.mlp = build_module(submodules.mlp, config=mlp_config, tp_group=config.tp_group)
        for before, block in (self.input_layernorm, self.self_attention), (self.pre_mlp_layernorm, self.mlp):
            if isinstance(before, Norm) and isinstance(block, Block):
                before.feeds_matmul = block.starts_with_matmul

        self._has_attention = not isinstance(self.self_attention, IdentityOp)
        self._has_mlp = not isinstance(self.mlp, IdentityOp)
        post_norm = None if layer.norm_position == "pre" else NORMS[layer.normalization]
        self.post_self_attn_layernorm = norm(post_norm) if post_norm and self._has_attention else None
        self.post_mlp_layernorm = norm(post_norm) if post_norm and self._has_mlp else None

        self.layer_scalar = nn.Parameter(torch.empty(1, dtype=torch.float32)) if layer.has_layer_scalars else None

        self.microbatch_users = [each for each in self.modules() if isinstance(each, UsesMicrobatch)]
        ours = (type(module).forward is PackedAttention.forward for module in self.self_attention.modules())
        self.can_split_tokens = not self._has_attention or any(ours)

    def _forward(self, hidden: Tensor, packing: PackedSeqParams) -> Tensor:
        for user in self.microbatch_users:
            user.microbatch = packing.microbatch
        masks = self._dropout_generator(packing.microbatch, hidden.device)
        if self._has_attention:
            outputs = self.self_attention(self.input_layernorm(hidden), attention_mask=None, packed_seq_params=packing)
            hidden = self._add_to_residual(hidden, outputs, self.post_self_attn_layernorm, masks)
        if self._has_mlp:
            outputs = self.mlp(self.pre_mlp_layernorm(hidden), padding_mask=None)
            hidden = self._add_to_residual(hidden, outputs, self.post_mlp_layernorm, masks)
        return hidden if self.layer_scalar is None else hidden * self.layer_scalar.detach().to(hidden.dtype)

    def _dropout_generator(self, microbatch: Microbatch, device: torch.device) -> torch.Generator | None:
        if not (self.config.hidden_dropout and self.training):
            return None
        tp_rank = self.config.tp_group.rank() if self.config.sequence_parallel else 0
        token_shard = tp_rank * microbatch.cp.size + microbatch.cp.rank
        return generator(device, *microbatch.seed, "hidden", self.layer_number, token_shard)

    def _add_to_residual(
        self,
        residual: Tensor,
        outputs: tuple[Tensor, Tensor | None],
        norm: nn.Module | None,
        masks: torch.Generator | None,
    ) -> Tensor:
        """Adds a block's bias, norm and dropout. Unlike Megatron, it keeps the residual stream's dtype."""
        output, bias = outputs
        if bias is not None:
            output = output + bias
        if norm is not None:
            output = norm(output)
        if masks is not None:
            kept = 1 - self.config.hidden_dropout
            output = output * torch.empty_like(output).bernoulli_(kept, generator=masks) / kept
        return torch.add(residual, output, alpha=self.config.architecture.residual_multiplier)


def layer_spec(architecture: Architecture, index: int) -> ModuleSpec:
    """Builds the `ModuleSpec` of the layer with this global index, through the user's `layer_spec` if there is one."""
    layer = architecture.of_layer(index)
    submodules = {}
    for block in blocks_of(architecture, index):
        submodules[block.slot.name] = MODULE_SPECS[type(block)](block)
        if block.slot.pre_norm and layer.norm_position != "post":
            submodules[block.slot.pre_norm] = NORMS[layer.normalization]
    spec = ModuleSpec(Layer, {"layer": layer, "index": index}, TransformerLayerSubmodules(**submodules))
    if architecture.layer_spec is None:
        return spec

    setting = f"{KEY}.layer_spec={architecture.layer_spec}"
    function = imported(architecture.layer_spec, f"{KEY}.layer_spec")
    arguments = architecture.layer_spec_arguments
    try:
        inspect.signature(function).bind(spec, index, **arguments)
    except TypeError:
        more = "".join(f", and take {name}" for name in arguments)
        raise UserError(f"{setting} must be a function of a layer's spec and its index{more}.") from None
    spec = function(spec, index, **arguments)
    if not isinstance(spec, ModuleSpec) or not (inspect.isclass(spec.module) and issubclass(spec.module, Layer)):
        raise UserError(f"{setting} must return the spec that it was given. Change only spec.submodules.")
    return spec
