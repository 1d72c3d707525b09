from dataclasses import replace

import pytest

from framework import UserError
from framework.launch.checks import check_settings
from framework.launch.config import compose, read_settings, resolve
from framework.launch.device_assignment import Machine, assign_devices
from framework.layout.balance import place
from framework.layout.placement import Workload


def assignments(overrides, gpus, cores=8, device="auto"):
    settings = read_settings(resolve(compose(["model=tiny", *overrides.split()])))
    checked, workload = check_settings(settings), Workload(10, 0.01)
    placement = place(checked.model.param_index, checked.schedule.topology, settings.parallelism, workload)
    ranks, gpus = placement.grid.ranks, gpus if isinstance(gpus, list) else [gpus]
    each = len(ranks) // len(gpus)
    machines = [Machine(ranks[index * each :][:each], range(count), cores) for index, count in enumerate(gpus)]
    return assign_devices(placement, workload, replace(settings.trainer, device=device), machines)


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
    assert [assignment.device for assignment in assignments(overrides, gpus)] == devices.split()


def test_cuda_without_enough_gpus_is_refused():
    with pytest.raises(UserError, match="needs a GPU for each of 2 ranks, and their machine has 1"):
        assignments("parallelism=pp", gpus=1, device="cuda")


def test_threads_follow_the_work():
    assert [assignment.threads for assignment in assignments("parallelism=ldt", gpus=0)] == [2, 6]
    crowded = assignments("parallelism=pp parallelism.pp=4", gpus=0, cores=2)
    assert [assignment.threads for assignment in crowded] == [1, 1, 1, 1]
