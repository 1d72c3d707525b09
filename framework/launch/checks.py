"""Everything that can be found wrong with a run in a moment: without torch, a tokenizer or weights."""

from dataclasses import dataclass

from framework.components import build
from framework.data.sources import Source, find_sources
from framework.model.source import ModelSource, find_model
from framework.optim.clipping import ClipPolicy
from framework.optim.lr_schedules import LrSchedule
from framework.placement import build_schedule, check_layers, check_microbatches, count_microbatches
from framework.schedules import Costs, Schedule
from framework.schedules.checker import check
from framework.settings import Settings
from framework.trainer.callback import build_callbacks


@dataclass(frozen=True)
class Checked:
    schedule: Schedule
    model: ModelSource
    data: dict[str, list[Source]]


def check_settings(settings: Settings) -> Checked:
    build(ClipPolicy, settings.optimizer.clip, "optimizer.clip")
    build(LrSchedule, settings.optimizer.lr_schedule, "optimizer.lr_schedule")
    build_callbacks(settings.callbacks)

    schedule = build_schedule(settings.parallelism)
    topology, batch_size = schedule.topology, settings.trainer.batch_size
    check_microbatches(settings.parallelism, schedule, batch_size)
    microbatches = count_microbatches(settings.parallelism, schedule, batch_size, tokens=0)
    check(schedule.order(microbatches, Costs.from_forward([1.0] * topology.stages)), topology, microbatches)

    data = find_sources(settings.data)
    model = find_model(settings.model)
    check_layers(settings.parallelism.layers, topology, model.architecture.num_layers)
    return Checked(schedule, model, data)
