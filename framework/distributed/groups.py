"""The process groups of tensor, context, expert and data parallelism, and of tied embeddings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch.distributed import ProcessGroup

from framework.distributed.site import Site
from framework.layout.grid import COPIES, SHARDS, groups_along
from framework.layout.placement import Placement


class DataParallelGroups(NamedTuple):
    """The ranks that compute with the same weight on other tokens, and so sum its gradient."""

    shards: ProcessGroup
    """The ranks across which ZeRO shards one copy of its state."""
    copies: ProcessGroup
    """The ranks that hold the same shard."""


@dataclass(frozen=True)
class ProcessGroups:
    """A rank's process groups. An axis that is not in use gets `alone`, the group of this rank only."""

    alone: ProcessGroup
    tp: ProcessGroup
    cp: ProcessGroup
    ep: ProcessGroup
    dense: DataParallelGroups
    experts: DataParallelGroups
    """The groups of the routed experts. Only one in `ep` replicas has a given expert."""
    tied: ProcessGroup
    """The two ranks with the embedding and a head that is tied to it."""

    @classmethod
    def create(cls, placement: Placement, site: Site) -> "ProcessGroups":
        """Creates the groups. All ranks of the site must call it."""
        blocks = [block for block in placement.grid.blocks if block.first in site.ranks]
        alone = [site.device_group([rank]) for rank in site.ranks][site.ranks.index(site.rank)]

        def own_group(groups: Iterable[Sequence[int]]) -> ProcessGroup:
            created = [(ranks, site.device_group(ranks)) for ranks in groups if len(ranks) > 1]
            return next((group for ranks, group in created if site.rank in ranks), alone)

        def data_parallel(of_experts: bool) -> DataParallelGroups:
            meshes = [block.weight_mesh(of_experts) for block in blocks]
            shards = own_group(ranks for mesh in meshes for ranks in groups_along(mesh, SHARDS))
            copies = own_group(ranks for mesh in meshes for ranks in groups_along(mesh, COPIES))
            return DataParallelGroups(shards, copies)

        tp, cp, ep = (
            own_group(ranks for block in blocks for ranks in block.groups(kind)) for kind in ("tp", "cp", "ep")
        )
        dense = data_parallel(of_experts=False)
        experts = data_parallel(of_experts=True) if ep.size() > 1 else dense
        return cls(alone, tp, cp, ep, dense, experts, tied=own_group(placement.tied_pairs()))
