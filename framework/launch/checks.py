"""Everything that can be found wrong with a run before its ranks start, but for its data."""

from dataclasses import dataclass
from pathlib import Path

from framework.balance import check_layers
from framework.components import build
from framework.data.sources import Source, find_sources
from framework.grid import Grid, check_replicas, check_tensor_split
from framework.link.addresses import check_link
from framework.model.source import ModelSource, find_model
from framework.optim.clipping import ClipPolicy
from framework.optim.lr_schedules import LrSchedule
from framework.schedules import Costs, Schedule, Topology
from framework.schedules.checker import check
from framework.schedules.choice import build_schedule, check_microbatches, count_microbatches
from framework.settings import Settings
from framework.trainer.callback import build_callbacks


@dataclass(frozen=True)
class Checked:
    schedule: Schedule
    model: ModelSource
    data: dict[str, list[Source]]


def check_settings(settings: Settings, with_data: bool = True) -> Checked:
    """What takes but a moment: it needs no torch, no tokenizer and no weights."""
    build(ClipPolicy, settings.optimizer.clip, "optimizer.clip")
    build(LrSchedule, settings.optimizer.lr_schedule, "optimizer.lr_schedule")
    build_callbacks(settings.callbacks)

    schedule = build_schedule(settings.parallelism)
    topology, batch_size = schedule.topology, settings.trainer.batch_size
    check_link(settings.link, topology.has_link)
    check_replicas(settings.parallelism, topology)
    check_microbatches(settings.parallelism, schedule, batch_size)
    microbatches = count_microbatches(settings.parallelism, schedule, batch_size, tokens=0)
    check(schedule.order(microbatches, Costs.from_forward([1.0] * topology.stages)), topology, microbatches)

    data = find_sources(settings.data) if with_data else {}
    model = find_model(settings.model, settings.peft)
    model.check_length(settings.data.max_length if with_data else 0)
    check_layers(settings.parallelism.layers, topology, model.architecture.num_layers)
    check_tensor_split(settings.parallelism, model.architecture)
    return Checked(schedule, model, data)


def check_with_torch(settings: Settings, topology: Topology) -> None:
    from framework.link.codecs import Codec
    from framework.optim.optimizer import check_optimizer
    from framework.optim.precision import Precision

    blocks = Grid.of(topology, settings.parallelism).blocks
    check_optimizer(settings.optimizer.algorithm, in_pieces=any(block.tp * block.shards > 1 for block in blocks))
    Precision(settings.precision)
    build(Codec, settings.link.codec, "link.codec")


def checked_weight_files(model: ModelSource) -> dict[str, Path] | None:
    from framework.model.weights import check_weights

    if files := model.weight_files():
        check_weights(model, files)
    return files
