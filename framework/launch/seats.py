"""Shares this machine's GPUs and cores among the ranks."""

import itertools
import math
import os

from framework.errors import UserError
from framework.placement import Placement, Workload
from framework.settings import TrainerSettings
from framework.trainer.job import Seat


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count()  # asks the driver's management library, and does not initialise CUDA


def count_cores() -> int:
    if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        return max(1, int(limit))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def assign_seats(
    placement: Placement, workload: Workload, settings: TrainerSettings, gpus: int, cores: int
) -> tuple[Seat, ...]:
    """A site computes on GPUs if each of its ranks gets one, since NCCL refuses two ranks on one device.

    The two sites are separate worlds, so the edge may share a GPU with the cloud. Ranks on the CPU get
    threads in proportion to their work.
    """
    ranks = range(placement.topology.ranks)
    devices = dict.fromkeys(ranks, "cpu")
    free = itertools.cycle(range(gpus))
    for site in dict.fromkeys(map(placement.site_ranks, reversed(ranks))):
        if settings.device == "cuda" and len(site) > gpus:
            raise UserError(
                f"trainer.device=cuda needs a GPU for each of {len(site)} ranks, and this machine has {gpus}. "
                "Lower parallelism.pp, or set trainer.device=auto."
            )
        if settings.device != "cpu" and len(site) <= gpus:
            devices |= {rank: f"cuda:{next(free)}" for rank in site}

    work = [flops * (devices[rank] == "cpu") for rank, flops in enumerate(placement.rank_flops(workload))]
    shares = [max(1, math.floor(cores * flops / (sum(work) or 1) + 0.4)) for flops in work]
    return tuple(
        Seat(devices[rank], shares[rank] if settings.threads == "auto" else settings.threads) for rank in ranks
    )
