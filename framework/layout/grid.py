"""The grid of ranks: their pipeline, data-parallel, context-parallel and tensor-parallel coordinates."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from framework.config.settings import ParallelismSettings
from framework.schedules import Topology

COPIES, SHARDS, EP, TP = range(4)
"""The axes of `RankBlock.weight_mesh`."""


class Position(NamedTuple):
    pp_rank: int
    dp_rank: int
    cp_rank: int
    tp_rank: int


@dataclass(frozen=True)
class RankBlock:
    """The dp x cp x tp ranks that execute one pipeline rank's actions. Along tp, their numbers are adjacent."""

    first: int
    dp: int
    tp: int
    shards: int = 1
    """The number of ranks across which ZeRO shards one copy of the state. As in Megatron, those of cp take part."""
    cp: int = 1
    ep: int = 1
    """The number of adjacent replicas across which a layer's experts are split."""

    @property
    def ranks(self) -> range:
        return range(self.first, self.first + self.dp * self.cp * self.tp)

    @property
    def copies(self) -> int:
        """The number of sets of replicas that each hold the whole state."""
        return min(self.dp // self.ep, self.dp * self.cp // self.shards)

    def rank(self, dp_rank: int, tp_rank: int = 0) -> int:
        return self.first + dp_rank * self.cp * self.tp + tp_rank

    @property
    def mesh(self) -> np.ndarray:
        """The ranks, as dp / ep x ep x cp x tp."""
        return np.arange(self.ranks.start, self.ranks.stop).reshape(-1, self.ep, self.cp, self.tp)

    def weight_mesh(self, of_experts: bool) -> np.ndarray:
        """The ranks, as copies x shards x ep x tp. For any weight but a routed expert's, that third axis has size 1."""
        if of_experts:  # Only one in `ep` replicas has a given expert.
            return self.mesh.swapaxes(1, 2).reshape(-1, max(1, self.shards // self.ep), self.ep, self.tp)
        return self.mesh.reshape(-1, self.shards, 1, self.tp)

    def first_copy(self, rank: int) -> int:
        """Returns the first of the ranks that hold just what `rank` does."""
        return next(group[0] for group in groups_along(self.weight_mesh(of_experts=True), COPIES) if rank in group)

    def groups(self, kind: str) -> list[list[int]]:
        """Lists the groups of `tp`, `cp` or `ep`."""
        return groups_along(self.mesh, {"ep": 1, "cp": 2, "tp": 3}[kind])


def groups_along(mesh: np.ndarray, axis: int) -> list[list[int]]:
    """Lists the groups of ranks whose coordinates differ on this axis only."""
    return np.moveaxis(mesh, axis, -1).reshape(-1, mesh.shape[axis]).tolist()


@dataclass(frozen=True)
class Grid:
    """Maps global ranks to their site and their coordinates, as Megatron's `parallel_state` does."""

    blocks: tuple[RankBlock, ...]
    """One block for each pipeline rank."""
    has_link: bool

    @classmethod
    def of(cls, topology: Topology, settings: ParallelismSettings) -> "Grid":
        blocks: list[RankBlock] = []
        for pp_rank in range(topology.ranks):
            first = blocks[-1].ranks.stop if blocks else 0
            is_edge = topology.has_link and pp_rank == 0
            dp = settings.edge_dp if is_edge else settings.dp
            cp = settings.edge_cp if is_edge else settings.cp
            tp = settings.edge_tp if is_edge else settings.tp
            ep = math.gcd(settings.ep, dp)
            wanted = min(settings.optimizer_replicas, dp // ep)
            copies = next(count for count in range(wanted, dp + 1) if dp // ep % count == 0)
            blocks.append(RankBlock(first, dp, tp, dp * cp // copies if settings.zero_stage else 1, cp, ep))
        return cls(tuple(blocks), topology.has_link)

    @cached_property
    def ranks(self) -> range:
        return range(self.blocks[-1].ranks.stop)

    @property
    def replicas(self) -> int:
        """The number of data-parallel pipelines, which divide a step's samples among them."""
        return self.blocks[-1].dp

    def position(self, rank: int) -> Position:
        pp_rank = next(index for index, block in enumerate(self.blocks) if rank in block.ranks)
        block = self.blocks[pp_rank]
        dp_rank, within = divmod(rank - block.first, block.cp * block.tp)
        return Position(pp_rank, dp_rank, *divmod(within, block.tp))

    def block(self, rank: int) -> RankBlock:
        return self.blocks[self.position(rank).pp_rank]

    def replicas_per_rank(self, pp_rank: int) -> int:
        """Counts the replicas whose microbatches one rank executes. Only an edge rank can have several."""
        return self.replicas // self.blocks[pp_rank].dp

    def replicas_of(self, rank: int) -> range:
        """Returns the replicas whose microbatches `rank` executes."""
        position = self.position(rank)
        count = self.replicas_per_rank(position.pp_rank)
        return range(position.dp_rank * count, (position.dp_rank + 1) * count)

    def rank_for(self, pp_rank: int, replica: int) -> int:
        """Returns the first of the cp x tp ranks that execute `replica`: the inverse of `replicas_of`."""
        block = self.blocks[pp_rank]
        return block.rank(replica * block.dp // self.replicas)

    def site(self, rank: int) -> str:
        return ("edge" if rank in self.blocks[0].ranks else "cloud") if self.has_link else "local"

    @cached_property
    def sites(self) -> dict[str, range]:
        """The ranks of each site, which share a `torch.distributed` world."""
        edge = self.blocks[0].ranks
        return {"edge": edge, "cloud": self.ranks[len(edge) :]} if self.has_link else {"local": self.ranks}

    def started(self, site: str) -> range:
        """Returns the ranks that a command with this `link.site` starts."""
        return self.sites.get(site, self.ranks)

    def label(self, rank: int) -> str:
        """Returns a rank's name for messages and charts."""
        details = [self.site(rank)] if self.has_link else []
        for kind, index in zip(("dp", "cp", "tp"), self.position(rank)[1:], strict=True):
            if getattr(self.block(rank), kind) > 1:
                details.append(f"{kind} {index}")
        return f"rank {rank} ({', '.join(details)})" if details else f"rank {rank}"


def with_replicas(settings: ParallelismSettings, dp: int) -> ParallelismSettings:
    return replace(settings, dp=dp, edge_dp=math.gcd(settings.edge_dp, dp))


def fit_world(settings: ParallelismSettings, topology: Topology, site: str, world_size: int) -> ParallelismSettings:
    """Lowers `dp` until the layout fits torchrun's `world_size`. Ranks that are left over stand by."""
    smaller = (with_replicas(settings, dp) for dp in range(settings.dp, 0, -settings.ep))
    return next((fit for fit in smaller if len(Grid.of(topology, fit).started(site)) <= world_size), settings)
