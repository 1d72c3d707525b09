"""Connects a rank to its site and to the link, and runs its loop over the leader's commands."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist

from framework.checkpoints.directory import CHUNK_BYTES
from framework.config.components import build
from framework.distributed.groups import ProcessGroups
from framework.distributed.site import Site, share_gpu
from framework.link.codecs import Codec
from framework.link.gateway import Gateway
from framework.link.noise import Noise
from framework.link.wire import Wire
from framework.model.spec.architecture import layer_of
from framework.pipeline.link_channels import LinkEncoding
from framework.pipeline.rank_channels import RankChannels, incoming_lanes
from framework.protocol.commands import OpenRun, Shutdown, TrainStep
from framework.protocol.connection import meet_separate_site
from framework.protocol.handshake import check_compatibility
from framework.protocol.job import Interruption, InterruptionCheck, RankJob
from framework.protocol.messages import Command, Reply
from framework.worker.cloud_log import CloudLog
from framework.worker.compute import choose_compute
from framework.worker.worker import Worker


class Rendezvous(Protocol):
    """How the ranks of one launch find each other."""

    def store(self, site: str) -> dist.Store: ...

    def connect(self, wire: Wire, site: str, streams: int) -> None: ...


@dataclass(frozen=True)
class Rank:
    """One process of a run: its connections, and its worker."""

    site: Site
    gateway: Gateway | None
    """Only the root of a site has one, and only where there is a link."""
    channels: RankChannels
    worker: Worker

    @classmethod
    def join(cls, job: RankJob, rank: int, rendezvous: Rendezvous) -> "Rank":
        """Joins the site's process groups and builds the model. The root has yet to `meet` the other site."""
        placement = job.placement
        link = job.settings.link
        timeout_s = job.settings.trainer.timeout_s
        name = placement.grid.site(rank)
        device = torch.device(job.assignments[rank].device)
        site = Site(placement.grid.sites[name], rank, rendezvous.store(name), device, job.patience_s)
        if job.settings.trainer.share_gpus:
            share_gpu(rank)
        gateway = None
        if placement.topology.has_link and rank == site.root:
            wire = Wire(link, timeout_s, _frame_bytes(job, name), pins=device.type == "cuda")
            gateway = Gateway(wire, incoming_lanes(placement, site.ranks), "cloud" if name == "edge" else "edge")
        compute = choose_compute(job, site)
        groups = ProcessGroups.create(placement, site)
        noise = Noise(link.noise, job.noise_key) if name == "edge" else Noise()
        link_encoding = LinkEncoding(
            device, compute.precision.param_dtype, build(Codec, link.codec, "link.codec"), noise
        )
        channels = RankChannels(placement, site, groups, gateway, link_encoding)
        return cls(site, gateway, channels, Worker(job, site, groups, channels, compute))

    def meet(
        self,
        job: RankJob,
        folder: Path,
        rendezvous: Rendezvous,
        interruption: InterruptionCheck,
        on_hello: Callable[[bool], None],
    ) -> None:
        """On the root of a site, opens the link and checks that the sites are compatible."""
        if self.gateway is None:
            return
        if job.sites_are_separate:
            meet_separate_site(self.gateway, job, folder, interruption, on_hello)
        else:
            site = job.placement.grid.site(self.site.rank)
            streams = job.settings.link.streams
            rendezvous.connect(self.gateway.wire, site, 1 if streams == "auto" else streams)
            check_compatibility(self.gateway, job, on_hello)

    def serve(self, command: Command) -> Reply[Any] | None:
        """Has this rank's whole site execute `command`. The root returns the rows of all its ranks."""
        if command.root_only:
            return self.worker.execute(command)
        if self.site.rank == self.site.root:
            self.site.broadcast_command(command.to_frame())
        if isinstance(command, Shutdown):
            self.channels.close()
            self.site.close()
            return None
        reply = self.worker.execute(command)
        return reply and replace(reply, rows=self.site.gather_rows(reply.rows))

    def follow(self, interruption: InterruptionCheck, on_hello: Callable[[bool], None], log: CloudLog | None) -> None:
        """Serves commands until the shutdown. This is the main loop of every rank but the leader."""
        command = None
        while not isinstance(command, Shutdown):
            command = Command.from_frame(
                self.gateway.receive(no_timeout=True) if self.gateway else self.site.receive_command()
            )
            if self.gateway and isinstance(command, OpenRun):
                command = replace(command, edge=self.gateway.edge_name)
            reply = self.serve(command)
            if log:
                log.note(command, reply)
            if self.gateway and reply:
                if isinstance(command, TrainStep) and (stop := interruption()):
                    reply = replace(reply, stop=stop)
                    on_hello(stop is Interruption.REGROW)
                self.gateway.send(reply.to_frame())


def _frame_bytes(job: RankJob, site: str) -> int:
    """The largest frame that a site accepts: hidden states, a chunk of a checkpoint, or at the edge any weight."""
    largest = max(weight.size for name, weight in job.source.param_index.items() if layer_of(name) is not None)
    weights = 4 * largest if site == "edge" else 0
    return max(int(job.settings.link.max_frame_mb * 1e6), weights, CHUNK_BYTES) + (1 << 16)
