"""The grid of ranks: their pipeline, data-parallel and tensor-parallel coordinates."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from framework.errors import UserError
from framework.model.spec.architecture import Architecture
from framework.schedules import Topology
from framework.settings import ParallelismSettings


class Position(NamedTuple):
    pp_rank: int
    dp_rank: int
    tp_rank: int


@dataclass(frozen=True)
class Block:
    """The dp x tp ranks that execute one pipeline rank's actions. Tensor-parallel neighbors have adjacent numbers."""

    first: int
    dp: int
    tp: int
    copies: int
    """The number of whole copies of the weights and the optimizer's state among its replicas."""

    @property
    def ranks(self) -> range:
        return range(self.first, self.first + self.dp * self.tp)

    @property
    def shards(self) -> int:
        """The number of adjacent replicas across which ZeRO shards one copy."""
        return self.dp // self.copies

    def rank(self, dp_rank: int, tp_rank: int = 0) -> int:
        return self.first + dp_rank * self.tp + tp_rank

    def tp_groups(self) -> list[range]:
        return [self.ranks[dp_rank * self.tp :][: self.tp] for dp_rank in range(self.dp)]

    def shard_groups(self) -> list[range]:
        """Lists the groups of ranks across which ZeRO shards one copy."""
        columns = (self.ranks[tp_rank :: self.tp] for tp_rank in range(self.tp))
        return [column[copy * self.shards :][: self.shards] for column in columns for copy in range(self.copies)]

    def copy_groups(self) -> list[range]:
        """Lists the groups of ranks that hold the same shard."""
        stride = self.shards * self.tp
        return [self.ranks[offset::stride] for offset in range(stride)]


@dataclass(frozen=True)
class Grid:
    """Maps global ranks to their site and their coordinates, as Megatron's `parallel_state` does."""

    blocks: tuple[Block, ...]
    """One block for each pipeline rank."""
    has_link: bool

    @classmethod
    def of(cls, topology: Topology, settings: ParallelismSettings) -> "Grid":
        blocks: list[Block] = []
        for pp_rank in range(topology.ranks):
            first = blocks[-1].ranks.stop if blocks else 0
            on_edge = topology.has_link and pp_rank == 0
            dp, tp = (settings.edge_dp, settings.edge_tp) if on_edge else (settings.dp, settings.tp)
            wanted = min(settings.optimizer_replicas, dp) if settings.zero_stage else dp
            blocks.append(Block(first, dp, tp, next(n for n in range(wanted, dp + 1) if dp % n == 0)))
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
        return Position(pp_rank, *divmod(rank - self.blocks[pp_rank].first, self.blocks[pp_rank].tp))

    def block(self, rank: int) -> Block:
        return self.blocks[self.position(rank).pp_rank]

    def replicas_of(self, rank: int) -> range:
        """Returns the replicas whose microbatches `rank` executes. Only an edge rank can have several."""
        count, dp_rank = self.replicas // self.block(rank).dp, self.position(rank).dp_rank
        return range(dp_rank * count, (dp_rank + 1) * count)

    def rank_for(self, pp_rank: int, replica: int) -> int:
        """Returns the first of the tensor-parallel ranks that execute `replica`: the inverse of `replicas_of`."""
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
        block, position = self.block(rank), self.position(rank)
        details = [self.site(rank)] * self.has_link
        details += [f"dp {position.dp_rank}"] * (block.dp > 1) + [f"tp {position.tp_rank}"] * (block.tp > 1)
        return f"rank {rank} ({', '.join(details)})" if details else f"rank {rank}"


def check_replicas(settings: ParallelismSettings, topology: Topology) -> None:
    if not topology.has_link and (settings.edge_dp, settings.edge_tp) != (1, 1):
        raise UserError("parallelism.edge_dp and parallelism.edge_tp need an edge. Choose parallelism=ldt.")
    for key in "edge_dp", "optimizer_replicas":
        if settings.dp % (size := getattr(settings, key)):
            raise UserError(
                f"parallelism.{key}={size} does not divide parallelism.dp={settings.dp}. Try {_divisors(settings.dp)}."
            )


def check_world(settings: ParallelismSettings, topology: Topology, site: str, world_size: int | None) -> None:
    needed = len(Grid.of(topology, settings).started(site))
    if world_size and (world_size < needed or (world_size > needed and not settings.elastic)):
        pp = f"(pp={settings.pp} - 1)" if topology.has_link else f"pp={settings.pp}"
        sizes = [f"edge_dp={settings.edge_dp} x edge_tp={settings.edge_tp}"] * (topology.has_link and site != "cloud")
        sizes += [f"{pp} x dp={settings.dp} x tp={settings.tp}"] * (site != "edge")
        raise UserError(
            f"torchrun has started {world_size} ranks, but the layout has {needed}: {' + '.join(sizes)}. Change those "
            "keys of parallelism, or --nnodes and --nproc-per-node."
        )


def check_tensor_split(settings: ParallelismSettings, model: Architecture) -> None:
    layers = [model.of_layer(number) for number in range(model.num_layers)]
    key = "num_attention_heads" if model.multi_latent_attention else "num_query_groups"
    heads = {getattr(layer, key) for layer in layers if layer.num_attention_heads}
    widths = {layer.moe_ffn_hidden_size or layer.ffn_hidden_size for layer in layers}
    widths = (widths | {model.moe_shared_expert_intermediate_size or 0}) - {0}
    for key in "tp", "edge_tp":
        if (common := math.gcd(*heads, *widths)) % (size := getattr(settings, key)):
            raise UserError(
                f"parallelism.{key}={size} must divide the model's {_all(heads)} key-value heads and "
                f"its MLP's width of {_all(widths)}. Try {_divisors(common)}."
            )


def _all(sizes: set[int]) -> str:
    return " and ".join(map(str, sorted(sizes)))


def _divisors(number: int) -> str:
    return " or ".join(str(divisor) for divisor in range(1, number + 1) if number % divisor == 0)
