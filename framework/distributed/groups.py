"""The process groups in which a rank computes, reduces and gathers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch.distributed import ProcessGroup

from framework.distributed.site import Site
from framework.layout.placement import Placement


@dataclass(frozen=True)
class Groups:
    """An axis that is not in use has `alone`, the group of this rank only."""

    alone: ProcessGroup
    tp: ProcessGroup
    shards: ProcessGroup
    """The replicas that hold one copy of the state between them."""
    copies: ProcessGroup
    """The replicas that hold the same shard."""
    tied: ProcessGroup
    """The two ranks with the embedding and a head that is tied to it."""

    @classmethod
    def create(cls, placement: Placement, site: Site) -> "Groups":
        """All ranks of the site take part."""
        blocks = [block for block in placement.grid.blocks if block.first in site.ranks]
        alone = [site.device_group([rank]) for rank in site.ranks][site.ranks.index(site.rank)]

        def ours(groups: Iterable[Sequence[int]]) -> ProcessGroup:
            made = [(ranks, site.device_group(ranks)) for ranks in groups if len(ranks) > 1]
            return next((group for ranks, group in made if site.rank in ranks), alone)

        return cls(
            alone,
            tp=ours(ranks for block in blocks for ranks in block.tp_groups()),
            shards=ours(ranks for block in blocks for ranks in block.shard_groups()),
            copies=ours(ranks for block in blocks for ranks in block.copy_groups()),
            tied=ours(placement.tied_pairs()),
        )
