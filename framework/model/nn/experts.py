"""A mixture of experts, from Megatron's routing, losses and experts.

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
from framework.model.nn.linears import WholeLinear, enter_tensor_parallel, leave_tensor_parallel
from framework.model.nn.microbatch import LOAD_BALANCING, ROUTER_Z, Microbatch
from framework.model.nn.transformer_config import varied
from framework.model.ops.experts import Permutation
from framework.system.devices import autocast


class Experts(nn.Module):
    """Each tensor-parallel rank routes all the tokens, through its part of every expert."""

    microbatch: Microbatch

    def __init__(
        self, config: TransformerConfig, submodules: MLPSubmodules, tp_group: ProcessGroup, layer: int
    ) -> None:
        super().__init__()
        self.config, self._tp, self._layer = config, tp_group, layer
        self.router = WholeLinear(config.hidden_size, config.num_moe_experts, config, keeps_precision=True)
        groups = ProcessGroupCollection(expt_tp=tp_group, ep=None, expt_dp=None)
        narrow = varied(config, ffn_hidden_size=config.moe_ffn_hidden_size)
        self.experts = GroupedMLP(config.num_moe_experts, narrow, submodules, groups)
        self.shared_experts = None
        if width := config.moe_shared_expert_intermediate_size:
            shared = varied(config, ffn_hidden_size=width)
            self.shared_experts = MLP(shared, submodules, is_expert=True, ffn_hidden_size=width, tp_group=tp_group)

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        whole = enter_tensor_parallel(hidden, self.config, self._tp)
        tokens = whole[: self.microbatch.tokens, 0]
        with autocast(tokens.device, None):
            weights, chosen = self._route(self.router(tokens).float())
        choices = chosen.float().topk(self.config.moe_router_topk, dim=1).indices
        permutation = Permutation.of(choices, self.config.num_moe_experts)
        gates = weights.gather(1, choices).flatten().index_select(0, permutation.order)
        rows = permutation.permute(tokens.to(self.experts.runtime.dtype))
        mixed = permutation.unpermute(self.experts(rows, permutation.ends, gates)).to(tokens.dtype)
        if self.shared_experts:
            mixed = mixed + self.shared_experts(tokens)[0]
        return leave_tensor_parallel(mixed, len(whole), self.config, self._tp), None

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Both are tokens x experts: what each output is weighed by, and which experts each token has chosen.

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
            weights = self._attach(weights, LOAD_BALANCING, self._imbalance(logits), config.moe_aux_loss_coeff)
        if config.moe_z_loss_coeff:
            weights = self._attach(
                weights, ROUTER_Z, moe_utils.z_loss_func(logits, len(logits)), config.moe_z_loss_coeff
            )
        return weights, chosen

    def _within_capacity(self, weights: Tensor, chosen: Tensor) -> Tensor:
        """Megatron's own policy `position` leaves it to `topk` which of equals it keeps, so we rank by position."""
        config, earliness = self.config, torch.arange(len(chosen), 0, -1, device=chosen.device)[:, None]
        return moe_utils.apply_router_token_dropping(
            weights if config.moe_token_drop_policy == "probs" else (chosen * earliness).float(),
            chosen,
            config.moe_router_topk,
            config.moe_expert_capacity_factor,
            pad_to_capacity=config.moe_pad_expert_input_to_capacity,
        )[1]

    def _imbalance(self, logits: Tensor) -> Tensor:
        """The Switch Transformer's loss, times the number of tokens. It is 1 a token if the experts are used evenly."""
        (tokens, experts), top = logits.shape, self.config.moe_router_topk
        chosen, scores = moe_utils.compute_routing_scores_for_aux_loss(
            logits, top, self.config.moe_router_score_function
        )
        if self.config.moe_router_load_balancing_type == "aux_loss":
            return moe_utils.switch_load_balancing_loss_func(scores, chosen.sum(dim=0), tokens, top, experts, tokens)
        mean_weights = self.microbatch.mean_weights(logits.device)  # Each token meets the loads of its own sample.
        loads = (mean_weights > 0).float().T @ (mean_weights @ chosen.float())
        return (scores * loads).sum() * (experts / top)

    def _attach(self, weights: Tensor, name: str, loss: Any, coefficient: float) -> Tensor:
        """The backward pass through `weights` then differentiates `loss` too. Each rank of the group adds its share."""
        self.microbatch.losses[name, self._layer] = loss.detach()
        scale = coefficient * self.microbatch.loss_weights.token / self._tp.size()
        return moe_utils.MoEAuxLossAutoScaler.apply(weights, loss * scale) if scale else weights
