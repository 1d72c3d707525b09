"""Tests and times collectives between this machine's devices for `horseshoe doctor`, in real ranks."""

import json
import tempfile
import time
from collections.abc import Callable, Sequence
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException, start_processes

from framework.distributed.site import Site, share_gpu
from framework.errors import HorseshoeError
from framework.launch.cluster.rendezvous import LocalRendezvous
from framework.launch.rank.fork_server import start_fork_server
from framework.launch.rank.process import bind_device
from framework.protocol.job import DeviceAssignment
from framework.system import disk
from framework.system.compat import all_gather_single, reduce_scatter_single
from framework.system.devices import synchronize

_SHARD_NUMBERS = 1 << 21


class CollectiveResult(NamedTuple):
    name: str
    is_right: bool
    bytes_per_second: float
    """The size of a rank's whole buffer, over the time of the slowest rank."""


def try_collectives(devices: Sequence[str], timeout_s: float) -> list[CollectiveResult]:
    """Runs each collective on one rank per device; `devices` may repeat. A failure or hang is a `HorseshoeError`."""
    start_fork_server()
    with tempfile.TemporaryDirectory() as folder:
        arguments = devices, Path(folder), timeout_s
        ranks = start_processes(_run_rank, arguments, nprocs=len(devices), join=False, start_method="forkserver")
        deadline = time.monotonic() + timeout_s
        try:
            while len(list(Path(folder).glob("*.json"))) < len(devices):
                if time.monotonic() > deadline:
                    raise HorseshoeError(f"The collectives did not end within trainer.timeout_s={timeout_s:g}.")
                ranks.join(timeout=0.1, grace_period=0)
        except (ProcessExitedException, ProcessRaisedException) as error:
            raise HorseshoeError(f"In the collectives, rank {error.error_index} failed: {str(error).strip()}") from None
        finally:
            for process in ranks.processes:
                process.kill()
                process.join()
        reports = [starmap(CollectiveResult, json.loads(file.read_bytes())) for file in Path(folder).glob("*.json")]
    return [
        CollectiveResult(each[0].name, all(r.is_right for r in each), min(r.bytes_per_second for r in each))
        for each in zip(*reports, strict=True)
    ]


def _run_rank(rank: int, devices: Sequence[str], folder: Path, timeout_s: float) -> None:
    bind_device(DeviceAssignment(devices[rank], threads=1), seed=0)
    store = LocalRendezvous(folder, timeout_s).store("doctor")
    site = Site(range(len(devices)), rank, store, torch.device(devices[rank]), timeout_s)
    if len(set(devices)) < len(devices):
        share_gpu(rank)
    disk.write(folder / f"{rank}.json", json.dumps(_run_collectives(site, site.device_group(site.ranks))).encode())
    time.sleep(timeout_s)  # Its peers may still need it. It is killed once all have reported.


def _run_collectives(site: Site, group: dist.ProcessGroup) -> list[CollectiveResult]:
    """Runs the collectives. Each rank holds its own multiple of one pattern, so every result is known exactly."""
    rank = site.rank
    size = len(site.ranks)
    pattern = (torch.arange(size * _SHARD_NUMBERS, device=site.device) % 251).float()
    multiples = torch.arange(1, size + 1, device=site.device)
    own = pattern * (rank + 1)
    total = pattern * multiples.sum()
    scattered = total.view(size, -1)[rank]
    gathered = (pattern.view(size, -1) * multiples[:, None]).flatten()

    def ring_exchange(received: Tensor) -> None:
        sending = dist.P2POp(dist.isend, own, (rank + 1) % size, group)
        for work in dist.batch_isend_irecv([sending, dist.P2POp(dist.irecv, received, (rank - 1) % size, group)]):
            work.wait()

    def timed(name: str, expected: Tensor, communicate: Callable[[Tensor], object]) -> CollectiveResult:
        for _ in range(2):  # The first time, the backend may connect.
            result = own[: len(expected)].clone()
            synchronize(site.device)
            site.barrier()
            started = time.perf_counter()
            communicate(result)
            synchronize(site.device)
            seconds = time.perf_counter() - started
        return CollectiveResult(name, torch.equal(result, expected), own.nbytes / seconds)

    return [
        timed("all_reduce", total, lambda result: dist.all_reduce(result, group=group)),
        timed("reduce_scatter", scattered, lambda result: reduce_scatter_single(result, own, group=group)),
        timed("all_gather", gathered, lambda result: all_gather_single(result, own.view(size, -1)[rank], group)),
        timed("broadcast", pattern, lambda result: dist.broadcast(result, 0, group)),
        timed("send, recv", pattern * ((rank - 1) % size + 1), ring_exchange),
    ]
