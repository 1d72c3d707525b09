"""Gemma 4's mixture of experts."""

from typing import Any

import torch
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.mlp import MLPSubmodules
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from framework.model.nn.blocks import mlp
from framework.model.nn.blocks.experts import MixtureOfExperts
from framework.model.nn.expert_parallel import dispatch
from framework.model.nn.linears import enter_tensor_parallel, leave_tensor_parallel
from framework.model.nn.norms import NORMS
from framework.model.nn.transformer_config import LayerConfig
from framework.model.spec.blocks import NormedExpertsSpec


def module_spec(block: NormedExpertsSpec) -> ModuleSpec:
    return ModuleSpec(NormedExperts, {"block": block}, mlp.module_spec(block.expert).submodules)


class NormedExperts(MixtureOfExperts):
    """It takes the residual stream as it is. Each branch is summed over the tensor-parallel ranks by itself."""

    def __init__(
        self, config: LayerConfig, submodules: MLPSubmodules, tp_group: ProcessGroup, block: NormedExpertsSpec
    ) -> None:
        super().__init__(config, submodules, tp_group, block)
        self.per_expert_scale = nn.Parameter(torch.empty(block.count, dtype=config.params_dtype))

        def norm() -> nn.Module:
            return NORMS[config.normalization](config, config.hidden_size, config.layernorm_epsilon)

        self.router_norm = norm()
        self.pre_routed_layernorm = norm()
        self.pre_shared_layernorm = norm()
        self.post_routed_layernorm = norm()
        self.post_shared_layernorm = norm()

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        config = self.config
        assert self.shared_experts is not None
        gathered = enter_tensor_parallel(hidden, config)
        tokens = gathered[: self.microbatch.own_tokens, 0]
        choices, gates = self.router.route(self.router_norm(tokens) * config.hidden_size**-0.5, self.microbatch)
        gates = gates * self.per_expert_scale[choices]
        inputs = self.pre_routed_layernorm(tokens).to(self.runtime.dtype)
        routed = dispatch(self.experts, inputs, choices, gates, config.num_moe_experts, config.ep_group)
        shared = self.shared_experts(self.pre_shared_layernorm(tokens))[0]
        routed, shared = (leave_tensor_parallel(x.to(tokens.dtype), len(gathered), config) for x in (routed, shared))
        return self.post_routed_layernorm(routed) + self.post_shared_layernorm(shared), None
