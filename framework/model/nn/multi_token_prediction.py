"""Multi-token prediction (MTP), with the parameters of Megatron's block, which needs global process groups."""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.transformer import ModuleSpec, TransformerConfig, build_module
from torch import Tensor, nn

from framework.model.nn.core_attention import PackedSeqParams
from framework.model.nn.linears import ReplicatedLinear
from framework.model.nn.norms import NORMS


class _MTPLayer(nn.Module):
    def __init__(self, config: TransformerConfig, spec: ModuleSpec, pg_collection: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.enorm, self.hnorm, self.final_layernorm = (
            NORMS[config.normalization](config, width, config.layernorm_epsilon) for _ in range(3)
        )
        self.eh_proj = ReplicatedLinear(2 * width, width, config)
        self.transformer_layer = build_module(spec, config=config, pg_collection=pg_collection)

    def forward(self, hidden: Tensor, embedded: Tensor, packing: PackedSeqParams) -> Tensor:
        joined = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], dim=-1)).to(hidden.dtype)
        return self.final_layernorm(self.transformer_layer(joined, packing))


class MultiTokenPrediction(nn.Module):
    """The MTP layers. Depth k joins the previous depth's states with the token k ahead, to predict the next."""

    def __init__(self, config: TransformerConfig, specs: Sequence[ModuleSpec], pg_collection: Any) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_MTPLayer(config, spec, pg_collection) for spec in specs)

    def forward(self, hidden: Tensor, embedded: Sequence[Tensor], packing: PackedSeqParams) -> list[Tensor]:
        states = [hidden]
        for depth, tokens in zip(self.layers, embedded, strict=True):
            states.append(depth(states[-1], tokens, packing))
        return states[1:]
