"""The process groups of tensor and data parallelism, and of tied embeddings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch.distributed import ProcessGroup

from framework.distributed.site import Site
from framework.layout.placement import Placement


@dataclass(frozen=True)
class ProcessGroups:
    """A rank's process groups. An axis that is not in use gets `alone`, the group of this rank only."""

    alone: ProcessGroup
    tp: ProcessGroup
    shards: ProcessGroup
    """The replicas across which ZeRO shards one copy of the state."""
    copies: ProcessGroup
    """The replicas that hold the same shard, and all-reduce its gradient."""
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

        return cls(
            alone,
            tp=own_group(ranks for block in blocks for ranks in block.tp_groups()),
            shards=own_group(ranks for block in blocks for ranks in block.shard_groups()),
            copies=own_group(ranks for block in blocks for ranks in block.copy_groups()),
            tied=own_group(placement.tied_pairs()),
        )
