"""Joins a rank to its site and to the link, and keeps it serving the leader's commands."""

from dataclasses import asdict, dataclass
from typing import Protocol

import torch
import torch.distributed as dist

from framework.link.frames import Frame
from framework.link.gateway import Gateway
from framework.link.handshake import answer_ping, greet
from framework.link.wire import Wire
from framework.optim.precision import Precision
from framework.pipeline.groups import Groups
from framework.pipeline.site import Site
from framework.pipeline.wiring import Wiring, incoming_lanes
from framework.trainer.job import RankJob
from framework.trainer.worker import Worker


class Rendezvous(Protocol):
    """How ranks find each other."""

    def store(self, site: str) -> dist.Store: ...

    def connect(self, wire: Wire, site: str) -> None: ...


@dataclass(frozen=True)
class Rank:
    site: Site
    gateway: Gateway | None
    """Only the root of a site has one, and only where there is a link."""
    wiring: Wiring
    worker: Worker

    @classmethod
    def join(cls, job: RankJob, rank: int, rendezvous: Rendezvous) -> "Rank":
        placement, timeout_s = job.placement, job.settings.trainer.timeout_s
        name, device = placement.grid.site(rank), torch.device(job.seats[rank].device)
        site = Site(placement.grid.sites[name], rank, rendezvous.store(name), device, timeout_s)
        gateway = None
        if placement.topology.has_link and rank == site.root:
            rendezvous.connect(wire := Wire(job.settings.link), name)
            peer = "cloud" if name == "edge" else "edge"
            gateway = Gateway(wire, incoming_lanes(placement, site.ranks), peer, timeout_s)
            greet(gateway, {**asdict(placement.architecture), "layers": list(placement.layers)})
        groups, precision = Groups.create(placement, site), Precision(job.settings.precision)
        wiring = Wiring(placement, site, groups.tp, gateway, precision.param_dtype)
        return cls(site, gateway, wiring, Worker(job, site, groups, wiring, precision))

    def serve(self, command: Frame) -> Frame | None:
        """Has this rank's whole site serve `command`."""
        if self.site.rank == self.site.root:
            self.site.announce(command)
        if command.kind != "stop":
            return self.worker.serve(command)
        self.wiring.close()
        self.site.close()
        return None

    def follow(self) -> None:
        """The life of every rank but the leader."""
        while True:
            command = self.gateway.receive(patient=True) if self.gateway else self.site.listen()
            reply = answer_ping() if command.kind == "ping" else self.serve(command)
            if command.kind == "stop":
                return
            if self.gateway and reply:
                self.gateway.send(reply)
