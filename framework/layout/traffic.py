"""Estimates the bytes that a rank sends within its site, and the time that they take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from framework.config.settings import PrecisionSettings
from framework.layout.grid import COPIES, SHARDS, RankBlock, groups_along
from framework.layout.held_weights import HeldWeight
from framework.layout.placement import Placement
from framework.model.spec.architecture import EMBEDDING

_GATE_BYTES = _GRADIENT_BYTES = 4

Groups = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Interconnect:
    """The bytes a second that one device can send within its node, and to other nodes. By default, any take no time."""

    node_gpus: int = 8
    node_rate: float = math.inf
    network_rate: float = math.inf

    def faster(self, factor: float) -> "Interconnect":
        return replace(self, node_rate=self.node_rate * factor, network_rate=self.network_rate * factor)

    def rate(self, groups: Groups, site_root: int, is_ring: bool) -> float:
        """The rate of the slowest of these groups in a collective. The nodes are filled from the rank `site_root` on.

        A ring leaves a node through the adapters of all the group's GPUs there. An all-to-all has each GPU's own.
        """
        nodes = (np.array(groups) - site_root) // self.node_gpus
        spanning = nodes[nodes.min(axis=1) < nodes.max(axis=1)]
        if not len(spanning):
            return self.node_rate
        group_and_node = spanning + np.arange(len(spanning))[:, None] * (spanning.max() + 1)
        adapters = np.unique(group_and_node, return_counts=True)[1].min() if is_ring else 1
        return min(self.node_rate, self.network_rate * int(adapters))


def pass_bytes(placement: Placement, stage: int, precision: PrecisionSettings) -> dict[str, float]:
    """By `tp`, `cp` and `ep`: the bytes that a rank sends in a pass of this stage, for each token of a microbatch.

    A backward pass sends as much as a forward pass. The experts are taken to be evenly loaded.
    """
    ranks = placement.grid.blocks[placement.topology.stage_ranks[stage]]
    part = placement.stages[stage]
    layers: list[tuple[int | None, int]] = [*placement.param_index.alike(part.layers).items()]
    if part.has_head:
        layers.append((None, 1))
    token = placement.architecture.stream_size * precision.product_bytes
    sent = {"tp": 0.0, "cp": 0.0, "ep": 0.0}
    for layer, count in layers:
        for block in placement.param_index.costs(layer).blocks:
            # An all-reduce sends each element twice. A token goes to each of its experts, and comes back.
            sent["tp"] += count * 2 * token
            sent["cp"] += count * sum(block.cp_exchange(ranks.tp, ranks.cp)) * precision.product_bytes
            sent["ep"] += count * (2 * token + _GATE_BYTES) * block.experts_per_token
    return {kind: size * _to_others(getattr(ranks, kind)) / ranks.cp for kind, size in sent.items()}


def tied_bytes(placement: Placement, pp_rank: int) -> float:
    """The bytes that a rank sends once a step, to sum the gradients of the embedding and of its copy at the head."""
    embedding = placement.param_index[EMBEDDING]
    block = placement.grid.blocks[pp_rank]
    takes_part = pp_rank in (0, placement.topology.stage_ranks[-1]) and embedding.learns and placement.tied_pairs()
    return embedding.size / block.tp / block.shards * _GRADIENT_BYTES if takes_part else 0.0


class DataParallelTraffic(NamedTuple):
    """What a rank sends to gather weights and to reduce gradients, in bytes or in the seconds that those take."""

    per_microbatch: float
    per_step: float
    at_the_end: float
    """Also once a step, for what is outside the layers. No pass is left to hide it."""

    def total(self, microbatches: int) -> float:
        return microbatches * self.per_microbatch + self.per_step + self.at_the_end


def data_parallel_bytes(weights: Sequence[HeldWeight], block: RankBlock) -> DataParallelTraffic:
    return data_parallel_seconds(weights, block, 0, Interconnect(node_rate=1, network_rate=1))


def data_parallel_seconds(
    weights: Sequence[HeldWeight], block: RankBlock, site_root: int, interconnect: Interconnect
) -> DataParallelTraffic:
    def cost(of_experts: bool, axis: int) -> float:
        """The seconds for gathering or scattering one byte along this axis of the weights' mesh."""
        mesh = block.weight_mesh(of_experts)
        if mesh.shape[axis] == 1:
            return 0.0
        return _to_others(mesh.shape[axis]) / interconnect.rate(groups_along(mesh, axis), site_root, is_ring=True)

    costs = {kind: (cost(kind, SHARDS), cost(kind, COPIES)) for kind in {weight.of_expert for weight in weights}}
    per_microbatch = per_step = at_the_end = 0.0
    for weight in weights:
        among_shards, among_copies = costs[weight.of_expert]
        gather = weight.elements * weight.stored_bytes * among_shards
        per_microbatch += gather * weight.gathers
        if not weight.learns:
            continue
        scatter = weight.elements * weight.reduced_bytes * among_shards
        all_reduce = 2 * weight.elements / weight.shards * weight.reduced_bytes * among_copies
        once = 0.0 if weight.gathers else gather
        if weight.frees_gradient:
            per_microbatch += scatter
        else:
            once += scatter
        once += all_reduce
        if isinstance(weight.unit, int):
            per_step += once
        else:
            at_the_end += once
    return DataParallelTraffic(per_microbatch, per_step, at_the_end)


def _to_others(ranks: int) -> float:
    return (ranks - 1) / ranks
