"""Assigns each machine's GPUs and CPU threads to its ranks."""

import itertools
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from framework.config.settings import TrainerSettings
from framework.errors import UserError
from framework.launch.cluster.launcher_group import LauncherGroup
from framework.layout.placement import Placement, Workload
from framework.protocol.job import ELSEWHERE, DeviceAssignment


@dataclass(frozen=True)
class Machine:
    ranks: Sequence[int]
    gpus: Sequence[int]
    cores: int


def this_machine(ranks: Iterable[int]) -> Machine:
    import torch

    gpus = torch.cuda.device_count()  # asks the driver's management library, and does not initialize CUDA
    cores = len(os.sched_getaffinity(0))
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdigit():
        cores = max(1, int(limit)) * int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Under torchrun, it is for each rank.
    return Machine(list(ranks), list(range(gpus)), cores)


def find_machines(launchers: LauncherGroup, ranks: range) -> list[Machine]:
    """Gathers the ranks, GPUs and cores of every machine from all launchers."""
    machines: dict[str, Machine] = {}
    for node, fields in launchers.all_gather([os.environ.get("GROUP_RANK"), vars(this_machine(launchers.ours(ranks)))]):
        earlier = machines[node].ranks if node in machines else []
        machines[node] = Machine([*earlier, *fields["ranks"]], fields["gpus"], fields["cores"])
    return list(machines.values())


def assign_devices(
    placement: Placement, workload: Workload, settings: TrainerSettings, machines: Sequence[Machine]
) -> tuple[DeviceAssignment, ...]:
    """Returns each rank's device and thread count.

    A site with GPUs needs one for each of its ranks, since NCCL refuses two ranks on one device. The two sites are
    separate worlds, so the edge may share a GPU with the cloud. With `share_gpus`, any ranks may. Ranks on the CPU get
    threads in proportion to their work.
    """
    grid = placement.grid
    devices = {rank: "cpu" for machine in machines for rank in machine.ranks}
    free = [itertools.cycle(machine.gpus) for machine in machines]
    for site in reversed(grid.sites.values()):
        local_ranks = [[rank for rank in machine.ranks if rank in site] for machine in machines]
        has_gpus = any(ranks and machine.gpus for ranks, machine in zip(local_ranks, machines, strict=True))
        if settings.device == "cpu" or (settings.device == "auto" and not has_gpus):
            continue
        for ranks, machine, gpus in zip(local_ranks, machines, free, strict=True):
            if len(ranks) > len(machine.gpus) and not (settings.share_gpus and machine.gpus):
                raise UserError(
                    f"This layout needs a GPU for each of {len(ranks)} ranks, and their machine has "
                    f"{len(machine.gpus)}. Lower parallelism.pp, .dp, .cp or .tp; or set trainer.share_gpus=true to "
                    "test the layout on the GPUs that you have; or set trainer.device=cpu to train without them."
                )
            devices |= {rank: f"cuda:{next(gpus)}" for rank in ranks}

    flops = placement.rank_flops(workload)
    threads = dict.fromkeys(grid.ranks, 1)
    for machine in machines:
        work = {rank: flops[grid.position(rank).pp_rank] for rank in machine.ranks if devices[rank] == "cpu"}
        total = sum(work.values()) or 1
        threads |= {rank: max(1, math.floor(machine.cores * share / total + 0.4)) for rank, share in work.items()}
    return tuple(
        DeviceAssignment(
            devices.get(rank, ELSEWHERE), threads[rank] if settings.threads == "auto" else settings.threads
        )
        for rank in grid.ranks
    )
