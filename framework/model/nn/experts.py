"""The mixture-of-experts layer, built from Megatron's routing functions, auxiliary losses and experts.

Its `MoELayer` is not used: that keeps the auxiliary losses and their scale in globals, takes a pack for one
sample, and refuses tensor parallelism without sequence parallelism.
"""

from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe import moe_utils
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from framework.model.nn.grouped_mlp import GroupedMLP
from framework.model.nn.linears import ReplicatedLinear, enter_tensor_parallel, leave_tensor_parallel
from framework.model.nn.microbatch import LOAD_BALANCING, ROUTER_Z, Microbatch
from framework.model.nn.transformer_config import config_with
from framework.model.ops.experts import Permutation
from framework.system.devices import autocast


class MixtureOfExperts(nn.Module):
    """An MoE layer. Each tensor-parallel rank routes all the tokens, through its shard of every expert."""

    microbatch: Microbatch

    def __init__(
        self, config: TransformerConfig, submodules: MLPSubmodules, tp_group: ProcessGroup, layer: int
    ) -> None:
        super().__init__()
        self.config, self._tp, self._layer = config, tp_group, layer
        self.router = ReplicatedLinear(config.hidden_size, config.num_moe_experts, config, keeps_precision=True)
        groups = ProcessGroupCollection(expt_tp=tp_group, ep=None, expt_dp=None)
        narrow = config_with(config, ffn_hidden_size=config.moe_ffn_hidden_size)
        self.experts = GroupedMLP(config.num_moe_experts, narrow, submodules, groups)
        self.shared_experts = None
        if width := config.moe_shared_expert_intermediate_size:
            shared = config_with(config, ffn_hidden_size=width)
            self.shared_experts = MLP(shared, submodules, is_expert=True, ffn_hidden_size=width, tp_group=tp_group)

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        gathered = enter_tensor_parallel(hidden, self.config, self._tp)
        tokens = gathered[: self.microbatch.tokens, 0]
        with autocast(tokens.device, None):
            weights, chosen = self._route(self.router(tokens).float())
        choices = chosen.float().topk(self.config.moe_router_topk, dim=1).indices
        permutation = Permutation.of(choices, self.config.num_moe_experts)
        gates = weights.gather(1, choices).flatten().index_select(0, permutation.order)
        rows = permutation.permute(tokens.to(self.experts.runtime.dtype))
        mixed = permutation.unpermute(self.experts(rows, permutation.ends, gates)).to(tokens.dtype)
        if self.shared_experts:
            mixed = mixed + self.shared_experts(tokens)[0]
        return leave_tensor_parallel(mixed, len(gathered), self.config, self._tp), None

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the routing weights and the mask of chosen experts, both tokens x experts.

        A token that an expert drops keeps its row there, with a weight of 0, so that the host need not count the rows.
        """
        config = self.config
        weights, chosen = moe_utils.topk_routing_with_score_function(
            logits,
            config.moe_router_topk,
            config.moe_router_pre_softmax,
            config.moe_router_num_groups,
            config.moe_router_group_topk,
            config.moe_router_topk_scaling_factor,
            config.moe_router_score_function,
        )
        if not self.training:
            return weights, chosen
        if config.moe_expert_capacity_factor:
            weights = weights * self._within_capacity(weights.detach(), chosen)
        if config.moe_router_load_balancing_type != "none":
            loss = self._load_balancing_loss(logits)
            weights = self._attach_aux_loss(weights, LOAD_BALANCING, loss, config.moe_aux_loss_coeff)
        if config.moe_z_loss_coeff:
            loss = moe_utils.z_loss_func(logits, len(logits))
            weights = self._attach_aux_loss(weights, ROUTER_Z, loss, config.moe_z_loss_coeff)
        return weights, chosen

    def _within_capacity(self, weights: Tensor, chosen: Tensor) -> Tensor:
        """The mask of tokens that experts keep. Megatron's `position` policy breaks ties arbitrarily, so we rank."""
        config, earliness = self.config, torch.arange(len(chosen), 0, -1, device=chosen.device)[:, None]
        return moe_utils.apply_router_token_dropping(
            weights if config.moe_token_drop_policy == "probs" else (chosen * earliness).float(),
            chosen,
            config.moe_router_topk,
            config.moe_expert_capacity_factor,
            pad_to_capacity=config.moe_pad_expert_input_to_capacity,
        )[1]

    def _load_balancing_loss(self, logits: Tensor) -> Tensor:
        """The Switch Transformer's loss, summed over the tokens. It is 1 per token if experts are used evenly."""
        (tokens, experts), top = logits.shape, self.config.moe_router_topk
        chosen, scores = moe_utils.compute_routing_scores_for_aux_loss(
            logits, top, self.config.moe_router_score_function
        )
        if self.config.moe_router_load_balancing_type == "aux_loss":
            return moe_utils.switch_load_balancing_loss_func(scores, chosen.sum(dim=0), tokens, top, experts, tokens)
        mean_weights = self.microbatch.mean_weights(logits.device)  # The loads are counted per sample.
        loads = (mean_weights > 0).float().T @ (mean_weights @ chosen.float())
        return (scores * loads).sum() * (experts / top)

    def _attach_aux_loss(self, weights: Tensor, name: str, loss: Any, coefficient: float) -> Tensor:
        """Records `loss`, and makes the backward pass through `weights` differentiate it, 1/tp on each rank."""
        self.microbatch.losses[name, self._layer] = loss.detach()
        scale = coefficient * self.microbatch.loss_weights.token / self._tp.size()
        return moe_utils.MoEAuxLossAutoScaler.apply(weights, loss * scale) if scale else weights
