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
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from framework.model.linears import WholeLinear, enter_split, leave_split
from framework.model.microbatch import LOAD_BALANCING, ROUTER_Z, Microbatch
from framework.model.transformer_config import varied


class Experts(nn.Module):
    """Each tensor-parallel rank routes all the tokens, through its part of every expert."""

    microbatch: Microbatch

    def __init__(
        self, config: TransformerConfig, submodules: MLPSubmodules, tp_group: ProcessGroup, layer: int
    ) -> None:
        super().__init__()
        self.config, self._tp, self._layer = config, tp_group, layer
        self.router = WholeLinear(config.hidden_size, config.num_moe_experts, config)
        groups = ProcessGroupCollection(expt_tp=tp_group, ep=None, expt_dp=None)
        narrow = varied(config, ffn_hidden_size=config.moe_ffn_hidden_size)
        self.experts = SequentialMLP(config.num_moe_experts, narrow, submodules, groups)
        self.shared_experts = None
        if width := config.moe_shared_expert_intermediate_size:
            shared = varied(config, ffn_hidden_size=width)
            self.shared_experts = MLP(shared, submodules, is_expert=True, ffn_hidden_size=width, tp_group=tp_group)

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        whole = enter_split(hidden, self.config, self._tp)
        tokens = whole[: self.microbatch.tokens, 0]
        with torch.autocast(tokens.device.type, enabled=False):
            weights, chosen = self._route(self.router(tokens).float())
        experts, rows = chosen.T.nonzero(as_tuple=True)
        outputs, _ = self.experts(tokens.index_select(0, rows), chosen.sum(dim=0), weights[rows, experts])
        mixed = torch.zeros_like(tokens).index_put((rows,), outputs.to(tokens.dtype), accumulate=True)
        if self.shared_experts:
            mixed = mixed + self.shared_experts(tokens)[0]
        return leave_split(mixed, len(whole), self.config, self._tp), None

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Both are tokens x experts: what each output is weighed by, and whether it is computed at all."""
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
            chosen = self._within_capacity(weights.detach(), chosen)
        if config.moe_router_load_balancing_type != "none":
            apart = config.moe_router_load_balancing_type == "seq_aux_loss"
            imbalance = sum(map(self._imbalance, logits.split(self.microbatch.lengths if apart else len(logits))))
            weights = self._attach(weights, LOAD_BALANCING, imbalance, config.moe_aux_loss_coeff)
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
        return moe_utils.switch_load_balancing_loss_func(scores, chosen.sum(dim=0), tokens, top, experts, tokens)

    def _attach(self, weights: Tensor, name: str, loss: Any, coefficient: float) -> Tensor:
        """The backward pass through `weights` then differentiates `loss` too. Each rank of the group adds its share."""
        self.microbatch.losses[name, self._layer] = loss.detach()
        scale = coefficient * self.microbatch.shares.token / self._tp.size()
        return moe_utils.MoEAuxLossAutoScaler.apply(weights, loss * scale) if scale else weights
