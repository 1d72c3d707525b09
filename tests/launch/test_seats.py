from dataclasses import replace

import pytest

from framework import UserError
from framework.balance import place
from framework.config import compose, read_settings, resolve
from framework.launch.checks import check_settings
from framework.launch.seats import Machine, assign_seats
from framework.placement import Workload


def seats(overrides, gpus, cores=8, device="auto"):
    settings = read_settings(resolve(compose(["model=tiny", *overrides.split()])))
    checked, workload = check_settings(settings), Workload(10, 0.01)
    placement = place(checked.model.inventory, checked.schedule.topology, settings.parallelism, workload)
    ranks, gpus = placement.grid.ranks, gpus if isinstance(gpus, list) else [gpus]
    each = len(ranks) // len(gpus)
    machines = [Machine(ranks[index * each :][:each], range(count), cores) for index, count in enumerate(gpus)]
    return assign_seats(placement, workload, replace(settings.trainer, device=device), machines)


@pytest.mark.parametrize(
    ("overrides", "gpus", "devices"),
    [
        ("parallelism=pp", 1, "cpu cpu"),
        ("parallelism=pp", 2, "cuda:0 cuda:1"),
        ("parallelism=ldt", 1, "cuda:0 cuda:0"),
        ("parallelism=ldt parallelism.pp=3", 1, "cuda:0 cpu cpu"),
        ("parallelism=ldt parallelism.pp=3", 3, "cuda:2 cuda:0 cuda:1"),
        ("parallelism=pp parallelism.dp=2", [2, 2], "cuda:0 cuda:1 cuda:0 cuda:1"),
        ("parallelism=pp parallelism.dp=2", [2, 1], "cpu cpu cpu cpu"),
        ("parallelism=pp parallelism.pp=3 trainer.share_gpus=true", 2, "cuda:0 cuda:1 cuda:0"),
        ("parallelism=pp trainer.share_gpus=true", 0, "cpu cpu"),
    ],
)
def test_a_site_takes_gpus_only_if_each_rank_gets_its_own(overrides, gpus, devices):
    assert [seat.device for seat in seats(overrides, gpus)] == devices.split()


def test_cuda_without_enough_gpus_is_refused():
    with pytest.raises(UserError, match="needs a GPU for each of 2 ranks, and their machine has 1"):
        seats("parallelism=pp", gpus=1, device="cuda")


def test_threads_follow_the_work():
    assert [seat.threads for seat in seats("parallelism=ldt", gpus=0)] == [2, 6]
    assert [seat.threads for seat in seats("parallelism=pp parallelism.pp=4", gpus=0, cores=2)] == [1, 1, 1, 1]
