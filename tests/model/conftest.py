import pytest
import torch
import torch.distributed as dist

from framework.model.rank_model import RankModel
from framework.model.source import find_model
from framework.model.weights import initializer
from framework.placement import Placement
from framework.schedules import Topology
from framework.settings import ModelSettings


@pytest.fixture(scope="module")
def build():
    """Builds one rank's part of a model in this process."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def make(path, layers=None, stage_ranks=None, rank=0, files=None):
        source = find_model(ModelSettings(str(path), None))
        layers = layers or (source.architecture.num_layers,)
        placement = Placement(source.architecture, Topology(stage_ranks or (0,) * len(layers)), layers)
        initial = initializer(source, files or source.weight_files(), seed=0)
        model = RankModel(source.architecture, placement.parts(rank), initial, dist.group.WORLD, torch.device("cpu"))
        model.source, model.placement = source, placement
        return model

    yield make
    dist.destroy_process_group()
