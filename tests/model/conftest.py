import pytest
import torch
import torch.distributed as dist

from framework.config.composition import compose, read_settings, resolve
from framework.config.settings import ModelSettings
from framework.distributed.data_parallel import DataParallel
from framework.distributed.groups import DataParallelGroups, ProcessGroups
from framework.distributed.precision import Precision
from framework.layout.placement import Placement
from framework.model.hf.source import ModelSource, find_model
from framework.model.hf.weights import InitialWeights
from framework.model.nn.chunk import ChunkOptions
from framework.model.nn.rank_model import RankModel
from framework.schedules import Topology
from tests.helpers import plain_grid

FP32 = Precision(read_settings(resolve(compose(["precision=fp32"]))).precision)


@pytest.fixture(scope="module")
def build():
    """Returns a function that builds one rank's model chunks in this process, with their initial weights."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    alone, replicas = dist.group.WORLD, DataParallelGroups(dist.group.WORLD, dist.group.WORLD)
    groups = ProcessGroups(alone, alone, alone, alone, replicas, replicas, alone)

    def make(path, layers=None, stage_ranks=None, rank=0, files=None):
        source = path if isinstance(path, ModelSource) else find_model(ModelSettings(str(path), None))
        layers = layers or (source.architecture.num_layers,)
        topology = Topology(stage_ranks or (0,) * len(layers))
        placement = Placement(source.param_index, topology, layers, plain_grid(topology))
        options = ChunkOptions(torch.device("cpu"), alone, alone)
        model = RankModel(source.param_index, placement.stages_of(rank), options)
        DataParallel(model, groups, FP32, zero_stage=0, device=options.device).begin_step(microbatches=1)
        model.weights = {name: module.get_parameter(attribute) for name, module, attribute in model.owners()}
        initial = InitialWeights(source, files or source.weight_files(), seed=0)
        for name, weight in model.weights.items():
            weight.detach().copy_(initial(name))
        model.source, model.placement = source, placement
        return model

    yield make
    dist.destroy_process_group()
