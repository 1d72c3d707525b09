"""Gives a rank its channels to all its neighbours."""

from collections.abc import Callable

from framework.link.gateway import Gateway, Lane
from framework.link.relay import Relay, RelayedGateway
from framework.pipeline.channels import Channel, Endpoint, LinkChannel, LocalChannel, PeerChannel
from framework.pipeline.site import Site
from framework.schedules import Topology


def incoming_lanes(topology: Topology, ranks: range) -> list[Lane]:
    """The lanes that lead over the link to the site with these ranks."""
    return [lane for lane in topology.neighbours() if topology.crosses_link(*lane) and lane[1] in ranks]


class Wiring:
    def __init__(self, topology: Topology, site: Site, gateway: Gateway | None) -> None:
        """All ranks of the site take part. Only its root has the `gateway`."""
        self.channels: dict[Lane, Channel] = {(site.rank, site.rank): LocalChannel()}
        self._closers: list[Callable[[], None]] = [gateway.close] if gateway else []

        for lane in topology.neighbours():
            if all(rank in site.ranks for rank in lane):
                group = site.device_group(lane)
                if site.rank in lane:
                    self.channels[lane] = PeerChannel(group, site.device)

        for lane in incoming_lanes(topology, site.ranks):
            endpoint = gateway if lane[1] == site.root else self._relay(lane, site, gateway)
            if lane[1] == site.rank:
                assert endpoint is not None
                for direction in lane, (lane[1], lane[0]):
                    self.channels[direction] = LinkChannel(endpoint, direction, site.device)

    def close(self) -> None:
        for close in self._closers:
            close()

    def _relay(self, lane: Lane, site: Site, gateway: Gateway | None) -> Endpoint | None:
        pair = site.root, lane[1]
        inward, outward = site.host_group(pair), site.host_group(pair, patient=True)
        if gateway:
            self._closers.append(Relay(gateway, lane, inward, outward).join)
        if site.rank != lane[1]:
            return None
        relayed = RelayedGateway(inward, outward)
        self._closers.append(relayed.close)
        return relayed
