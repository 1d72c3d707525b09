"""The transformer layer, and the `ModuleSpec` that plugs our attention, norms and MLPs into it."""

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import ModuleSpec, TransformerConfig, build_module
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from framework.config.components import imported
from framework.errors import UserError
from framework.model.nn.attention import PackedAttention, PackedSeqParams
from framework.model.nn.experts import MixtureOfExperts
from framework.model.nn.hooks import PassHooks, on_backward
from framework.model.nn.latent_attention import LatentAttention
from framework.model.nn.linears import ColumnLinear, RowLinear
from framework.model.nn.microbatch import Microbatch
from framework.model.nn.norms import NORMS, HeadsRMSNorm, L2Norm, Norm
from framework.model.nn.self_attention import SelfAttention
from framework.model.nn.transformer_config import config_with
from framework.model.ops.kernels import RuntimeModule
from framework.model.ops.randomness import generator
from framework.model.ops.recomputation import recomputable
from framework.model.spec.architecture import Architecture
from framework.model.spec.validation import KEY


class Layer(nn.Module):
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
        **_: Any,
    ) -> None:
        super().__init__()
        if submodules.cross_attention is not IdentityOp:
            raise UserError(f"{KEY}.layer_spec sets cross_attention, but a layer has only self_attention and mlp.")
        heads, groups = layer.num_attention_heads, layer.num_query_groups
        config = config_with(config, num_attention_heads=heads, num_query_groups=groups, architecture=layer)
        config.tp_group, config.ep_group = pg_collection.tp, pg_collection.ep
        if index >= layer.num_layers:
            config.no_rope_freq = None
        self.config, self.layer_number = config, index + 1

        def norm(spec: Any) -> Any:
            return build_module(spec, config=config, hidden_size=layer.hidden_size, eps=layer.layernorm_epsilon)

        self.input_layernorm = norm(submodules.input_layernorm)
        self.self_attention = build_module(
            submodules.self_attention, config=config, layer_number=self.layer_number, pg_collection=pg_collection
        )
        self.pre_mlp_layernorm = norm(submodules.pre_mlp_layernorm)
        mlp_config = config_with(config, ffn_hidden_size=layer.ffn_hidden_size, add_bias_linear=layer.add_mlp_bias)
        self.mlp = build_module(submodules.mlp, config=mlp_config, tp_group=config.tp_group)
        for mlp in self.mlp.modules():
            if type(mlp) is MLP and _is_swiglu(mlp.config):  # Ungated, it passes on both gate and up.
                mlp.config, mlp.activation_func = config_with(mlp.config, gated_linear_unit=False), _SwiGLU()
        for before, block in (self.input_layernorm, self.self_attention), (self.pre_mlp_layernorm, self.mlp):
            if isinstance(before, Norm):
                before.feeds_matmul = type(block) in (SelfAttention, MLP)

        self._has_attention = not isinstance(self.self_attention, IdentityOp)
        self._has_mlp = not isinstance(self.mlp, IdentityOp)
        post_norm = None if layer.norm_position == "pre" else NORMS[layer.normalization]
        self.post_self_attn_layernorm = norm(post_norm) if post_norm and self._has_attention else None
        self.post_mlp_layernorm = norm(post_norm) if post_norm and self._has_mlp else None

        self.recomputes = self.forward_only = False
        self.hooks = PassHooks()
        self.microbatch_users: list[Any] = [self.mlp] if isinstance(self.mlp, MixtureOfExperts) else []
        """The submodules that need the `Microbatch`, which Megatron does not pass to them."""

    @property
    def can_split_tokens(self) -> bool:
        """Whether its attention, if it has one, exchanges tokens between context-parallel ranks."""
        ours = (type(module).forward is PackedAttention.forward for module in self.self_attention.modules())
        return not self._has_attention or any(ours)

    def forward(self, hidden_states: Tensor, packed_seq_params: PackedSeqParams, **_: Any) -> tuple[Tensor, None]:
        """As Megatron's block expects, it also returns a context for cross-attention."""
        self.hooks.before_forward()
        if self.forward_only or not torch.is_grad_enabled():
            with torch.no_grad():
                output = self._forward(hidden_states.detach(), packed_seq_params)
        else:
            if not hidden_states.requires_grad:  # The backward pass ends here.
                hidden_states = hidden_states.detach().requires_grad_()
            run = self._forward
            if self.recomputes and self.training:  # by torch's checkpoint, as Megatron's needs CUDA
                run = functools.partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
            if self.hooks.follows_backward:
                output = run(on_backward(hidden_states, self.hooks.after_backward), packed_seq_params)
                output = on_backward(output, self.hooks.before_backward)
            else:
                output = run(hidden_states, packed_seq_params)
        self.hooks.after_forward()
        return output, None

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
        return hidden

    def _dropout_generator(self, microbatch: Microbatch, device: torch.device) -> torch.Generator | None:
        if not (self.config.hidden_dropout and self.training):
            return None
        tp_rank = self.config.tp_group.rank() if self.config.sequence_parallel else 0
        tokens = tp_rank * microbatch.cp.size + microbatch.cp.rank  # Ranks have different ones.
        return generator(device, *microbatch.seed, "hidden", self.layer_number, tokens)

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


class _SwiGLU(RuntimeModule):
    def forward(self, gate_up: Tensor) -> Tensor:
        return recomputable(self.runtime.kernels.swiglu, gate_up)


def _is_swiglu(config: TransformerConfig) -> bool:
    plain = not config.glu_linear_offset and config.activation_func_clamp_value is None
    return plain and config.gated_linear_unit and config.activation_func is F.silu


def layer_spec(architecture: Architecture, index: int) -> ModuleSpec:
    """Builds the `ModuleSpec` of the layer with this global index, through the user's `layer_spec` if there is one."""
    layer, submodules = architecture.of_layer(index), TransformerLayerSubmodules()
    norm = IdentityOp if layer.norm_position == "post" else NORMS[layer.normalization]
    if layer.num_attention_heads:
        submodules.input_layernorm, submodules.self_attention = norm, _attention_spec(layer)
    if layer.ffn_hidden_size:
        submodules.pre_mlp_layernorm, submodules.mlp = norm, _mlp_spec(layer, index)
    spec = ModuleSpec(Layer, {"layer": layer, "index": index}, submodules)
    if (path := architecture.layer_spec) is None:
        return spec
    function, arguments = imported(path, key := f"{KEY}.layer_spec"), architecture.layer_spec_arguments
    try:
        inspect.signature(function).bind(spec, index, **arguments)
    except TypeError:
        more = "".join(f", and take {name}" for name in arguments)
        raise UserError(f"{key}={path} must be a function of a layer's spec and its index{more}.") from None
    return function(spec, index, **arguments)


def _attention_spec(layer: Architecture) -> ModuleSpec:
    if layer.multi_latent_attention:
        return ModuleSpec(LatentAttention, {"layer": layer})
    l2_norm = L2Norm if layer.other_fields.get("qk_l2_norm") else None
    norm = NORMS[layer.normalization] if layer.qk_layernorm else l2_norm
    submodules = SelfAttentionSubmodules(
        linear_qkv=ColumnLinear,
        core_attention=PackedAttention,
        linear_proj=RowLinear,
        q_layernorm=norm,
        k_layernorm=norm,
    )
    if layer.qk_layernorm_across_heads:
        submodules.q_layernorm = ModuleSpec(HeadsRMSNorm, {"heads": layer.num_attention_heads})
        submodules.k_layernorm = ModuleSpec(HeadsRMSNorm, {"heads": layer.num_query_groups})
    return ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.causal}, submodules)


def _mlp_spec(layer: Architecture, index: int) -> ModuleSpec:
    submodules = MLPSubmodules(linear_fc1=ColumnLinear, linear_fc2=RowLinear)
    if layer.num_moe_experts:
        return ModuleSpec(MixtureOfExperts, {"layer": index}, submodules)
    return ModuleSpec(MLP, {"ffn_hidden_size": layer.ffn_hidden_size}, submodules)
