import pytest
import torch
import torch.distributed as dist

from framework.layout.placement import Placement
from framework.model.hf.source import ModelSource, find_model
from framework.model.hf.weights import initializer
from framework.model.nn.chunk import ChunkOptions
from framework.model.nn.rank_model import RankModel
from framework.schedules import Topology
from framework.settings import ModelSettings
from tests.helpers import plain_grid


@pytest.fixture(scope="module")
def build():
    """Returns a function that builds one rank's model chunks in this process, with their initial weights."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def make(path, layers=None, stage_ranks=None, rank=0, files=None):
        source = path if isinstance(path, ModelSource) else find_model(ModelSettings(str(path), None))
        layers = layers or (source.architecture.num_layers,)
        topology = Topology(stage_ranks or (0,) * len(layers))
        placement = Placement(source.param_index, topology, layers, plain_grid(topology))
        options = ChunkOptions(torch.device("cpu"), dist.group.WORLD, dist.group.WORLD)
        model = RankModel(source.param_index, placement.stages_of(rank), options).to_empty(device="cpu")
        model.weights = {name: module.get_parameter(attribute) for name, module, attribute in model.owners()}
        initial = initializer(source, files or source.weight_files(), seed=0)
        for name, weight in model.weights.items():
            weight.detach().copy_(initial(name))
        model.source, model.placement = source, placement
        return model

    yield make
    dist.destroy_process_group()
