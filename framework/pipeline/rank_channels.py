"""Builds a rank's channels to the neighboring pipeline stages."""

import itertools
from collections.abc import Callable, Iterator

from framework.distributed.groups import ProcessGroups
from framework.distributed.site import Site
from framework.layout.placement import Placement
from framework.link.gateway import Gateway, Lane
from framework.link.relay import Relay, RelayedGateway
from framework.model.nn.context_parallel import ContextParallel
from framework.pipeline.channels import Channel, LocalChannel, PeerChannel
from framework.pipeline.link_channels import Endpoint, LinkChannel, LinkEncoding, SharedChannel


def incoming_lanes(placement: Placement, ranks: range) -> list[Lane]:
    """Lists the lanes that lead over the link to the site with these ranks."""
    return [lane for _, _, lane in _crossings(placement, ranks)]


def _crossings(placement: Placement, ranks: range) -> Iterator[tuple[int, Lane, Lane]]:
    """Yields, for each incoming lane, its replica, the pipeline ranks that it joins, and the lane itself."""
    grid = placement.grid
    topology = placement.topology
    for replica, (sender, receiver) in itertools.product(range(grid.replicas), topology.neighbors()):
        if topology.crosses_link(sender, receiver) and grid.rank_for(receiver, replica) in ranks:
            yield replica, (sender, receiver), (grid.rank_for(sender, replica), grid.rank_for(receiver, replica))


class RankChannels:
    """Builds and owns a rank's channels. All ranks of the site must create it; only the root has the `gateway`."""

    def __init__(
        self,
        placement: Placement,
        site: Site,
        groups: ProcessGroups,
        gateway: Gateway | None,
        link_encoding: LinkEncoding,
    ) -> None:
        grid = placement.grid
        topology = placement.topology
        dtype = link_encoding.dtype
        cp = ContextParallel(groups.cp)
        self.link_encoding = link_encoding
        here = grid.position(site.rank)
        self.by_replica: dict[int, dict[Lane, Channel]] = {
            replica: {(here.pp_rank, here.pp_rank): LocalChannel()} for replica in grid.replicas_of(site.rank)
        }
        """The channels of each replica that this rank serves, keyed by sending and receiving pipeline rank."""
        self._closers: list[Callable[[], None]] = [gateway.close] if gateway else []

        for ends in topology.neighbors():
            senders, receivers = (grid.blocks[pp_rank].ranks for pp_rank in ends)
            if senders[0] in site.ranks and receivers[0] in site.ranks:
                for pair in zip(senders, receivers, strict=True):
                    group = site.device_group(pair)
                    if site.rank in pair:
                        self.by_replica[here.dp_rank][ends] = PeerChannel(group, cp, site.device, dtype)

        for replica, ends, lane in _crossings(placement, site.ranks):
            endpoint = gateway if lane[1] == site.root else self._relay(lane, site, gateway)
            if ends[1] == here.pp_rank and replica in self.by_replica:
                for pp_ranks, ranks in (ends, lane), ((ends[1], ends[0]), (lane[1], lane[0])):  # in, and out
                    own = None
                    if lane[1] == site.rank:
                        assert endpoint is not None
                        own = LinkChannel(endpoint, ranks, replica, link_encoding)
                    self.by_replica[replica][pp_ranks] = SharedChannel(own, cp, groups.tp, link_encoding)

    def close(self) -> None:
        for close in self._closers:
            close()

    def _relay(self, lane: Lane, site: Site, gateway: Gateway | None) -> Endpoint | None:
        pair = site.root, lane[1]
        inward, outward = (site.host_group(pair, no_timeout=True) for _ in range(2))
        if gateway:
            self._closers.append(Relay(gateway, lane, inward, outward).join)
        if site.rank != lane[1]:
            return None
        relayed = RelayedGateway(inward, outward, site.timeout_s)
        self._closers.append(relayed.close)
        return relayed
