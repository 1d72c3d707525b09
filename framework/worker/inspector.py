"""Answers the commands that only read a rank's state."""

import hashlib
import os
import socket
import time
from dataclasses import dataclass

import torch

from framework.config.settings import DType
from framework.distributed.precision import Precision
from framework.distributed.sharded_parameters import ShardedParameters
from framework.distributed.site import Site
from framework.errors import LinkError
from framework.layout.placement import Placement
from framework.link.frames import Frame
from framework.model.spec.tensor_shard import TensorShard
from framework.pipeline.peak_flops import peak_flops
from framework.protocol import commands
from framework.protocol.messages import Reply
from framework.runs.schemas import RankInfo
from framework.system.devices import memory_id

_DTYPE_NAMES: dict[torch.dtype, DType] = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.half: "float16"}


@dataclass(frozen=True)
class Inspector:
    """Tells the leader about one rank's machine and parameters."""

    site: Site
    placement: Placement
    params: ShardedParameters
    precision: Precision

    def on_ping(self, command: commands.Ping) -> Reply:
        return command.reply([time.time()])

    def on_get_rank_info(self, command: commands.GetRankInfo) -> Reply:
        site = self.placement.grid.site(self.site.rank)
        process = (socket.gethostname(), os.getpid())
        return command.reply([RankInfo(site, self.site.rank, *process, self.precision.settings.name)])

    def on_get_gpu_id(self, command: commands.GetGpuId) -> Reply:
        return command.reply([memory_id(self.site.device) if self.site.device.type == "cuda" else None])

    def on_measure_peak_flops(self, command: commands.MeasurePeakFlops) -> Reply:
        return command.reply([peak_flops(self.site.device, self.precision.dtype)])

    def on_get_communication_dtypes(self, command: commands.GetCommunicationDtypes) -> Reply:
        dtypes = self.params.data_parallel.communication_dtypes
        return command.reply((name, _DTYPE_NAMES[dtype]) for name, dtype in dtypes.items())

    def on_hash_replicated_shards(self, command: commands.HashReplicatedShards) -> Reply:
        rows = []
        for name, param in self.params.items():
            if self.placement.has_copies(name):
                digest = hashlib.sha256(param.master.detach().cpu().view(torch.uint8).numpy().data)
                rows.append((name, self.site.rank, digest.hexdigest()))
        return command.reply(rows)

    def on_gather_parameter(self, command: commands.GatherParameter) -> Reply:
        """The root puts the parameter together from its owners' shards."""
        name = command.name
        site = self.site
        placement = self.placement
        if name not in placement.param_index or placement.owners(name)[0] not in site.ranks:
            raise LinkError(f"This site does not hold {name!r:.80}.")
        dtype = getattr(torch, placement.param_index[name].exported_dtype(self.precision.settings.param_dtype))
        owns = site.rank in placement.owners(name)
        own = {name: self.params[name].master.detach().to("cpu", dtype)} if owns else {}
        frames = {rank: site.fetch(Frame("shard", {}, own), rank) for rank in placement.owners(name)}
        if site.rank != site.root:
            return command.reply()
        whole = torch.empty(placement.param_index[name].shape, dtype=dtype)
        shards = {placement.shard(name, rank): frame.tensors[name] for rank, frame in frames.items()}
        TensorShard.full(whole.shape).fill(whole, shards)
        return command.reply(tensors={name: whole})
