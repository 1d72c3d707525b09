from dataclasses import replace

import pytest

from framework import UserError
from framework.config.composition import compose, read_settings, resolve
from framework.launch.checks.settings import check_settings
from framework.launch.cluster.device_assignment import Machine, assign_devices
from framework.layout.balance import place
from framework.layout.placement import Workload


def assignments(overrides, gpus, cores=8, device="auto"):
    settings = read_settings(resolve(compose(["model=tiny", *overrides.split()])))
    checked = check_settings(settings)
    workload = Workload(10, 0.01)
    placement = place(checked.model.param_index, checked.schedule.topology, settings.parallelism, workload)
    ranks = placement.grid.ranks
    gpus = gpus if isinstance(gpus, list) else [gpus]
    each = len(ranks) // len(gpus)
    machines = [Machine(ranks[index * each :][:each], range(count), cores) for index, count in enumerate(gpus)]
    return assign_devices(placement, workload, replace(settings.trainer, device=device), machines)


@pytest.mark.parametrize(
    ("overrides", "gpus", "devices"),
    [
        ("parallelism=pp", 0, "cpu cpu"),
        ("parallelism=pp", 2, "cuda:0 cuda:1"),
        ("parallelism=ldt", 1, "cuda:0 cuda:0"),
        ("parallelism=ldt", [0, 1], "cpu cuda:0"),
        ("parallelism=ldt parallelism.pp=3", 3, "cuda:2 cuda:0 cuda:1"),
        ("parallelism=pp parallelism.dp=2", [2, 2], "cuda:0 cuda:1 cuda:0 cuda:1"),
        ("parallelism=pp parallelism.pp=3 trainer.share_gpus=true", 2, "cuda:0 cuda:1 cuda:0"),
        ("parallelism=pp trainer.share_gpus=true", 0, "cpu cpu"),
    ],
)
def test_a_site_takes_the_gpus_of_its_machines(overrides, gpus, devices):
    assert [assignment.device for assignment in assignments(overrides, gpus)] == devices.split()


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("overrides", "gpus", "has"),
    [
        ("parallelism=dualpipev", 1, 1),
        ("parallelism=ldt parallelism.pp=3", 1, 1),
        ("parallelism=pp parallelism.dp=2", [2, 1], 1),
        ("parallelism=pp parallelism.dp=2 trainer.share_gpus=true", [2, 0], 0),
    ],
)
def test_too_few_gpus_are_refused_with_the_ways_out(overrides, gpus, has, device):
    with pytest.raises(UserError, match=f"2 ranks.* {has}\\..*share_gpus=true.*trainer.device=cpu"):
        assignments(overrides, gpus, device=device)
    assert {assignment.device for assignment in assignments(overrides, gpus, device="cpu")} == {"cpu"}


def test_threads_follow_the_work():
    assert [assignment.threads for assignment in assignments("parallelism=ldt", gpus=0)] == [2, 6]
    crowded = assignments("parallelism=pp parallelism.pp=4", gpus=0, cores=2)
    assert [assignment.threads for assignment in crowded] == [1, 1, 1, 1]
