"""A run as it could be started: its settings, its data and its hardware."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from framework.config.settings import Settings
from framework.errors import UserError
from framework.layout.balance import place
from framework.layout.memory import MemoryEstimate
from framework.layout.placement import Placement
from framework.layout.validation import check_layout
from framework.model.hf.source import ModelSource
from framework.model.spec.parameter_index import ParameterIndex
from framework.planning.corpus import Corpus
from framework.planning.devices import Device
from framework.planning.hardware import Hardware
from framework.schedules import Schedule
from framework.schedules.choice import MicrobatchCounter, build_schedule
from framework.schedules.step_size import StepSize


@dataclass(frozen=True)
class Scenario:
    """Everything from which a forecast is made."""

    settings: Settings
    schedule: Schedule
    model: ModelSource
    corpus: Corpus
    hardware: Hardware
    compose: Callable[..., Settings]
    """Returns the settings of the user's command, with its arguments as further overrides."""
    link_token_bytes: float = 0.0
    """The bytes of one token's hidden state on the link."""
    auto_codec: str | None = None
    """The codec that `link/codec=auto` would choose, if the run has that setting."""
    option: str | None = None
    """The option of the `parallelism` group that replaces the user's, if any."""

    @property
    def param_index(self) -> ParameterIndex:
        return self.model.param_index

    @cached_property
    def placement(self) -> Placement:
        return place(self.param_index, self.schedule.topology, self.settings.parallelism, self.corpus.workload)

    @cached_property
    def devices(self) -> list[Device]:
        return self.hardware.devices(self.settings, self.placement, self.corpus.workload)

    @cached_property
    def estimates(self) -> list[MemoryEstimate]:
        settings = self.settings
        return [
            MemoryEstimate(self.placement, pp_rank, settings.parallelism, settings.precision.resolved(device.has_bf16))
            for pp_rank, device in enumerate(self.devices)
        ]

    @property
    def step_tokens(self) -> float:
        return self.settings.trainer.batch_size * self.corpus.workload.sample_tokens

    def step(self, load: float = 1.0) -> StepSize:
        return self.corpus.workload.step(self.settings.trainer.batch_size, load)

    def computed_tokens(self, microbatches: int) -> float:
        """The tokens that a mean step computes, with so many microbatches for each replica."""
        return self.step().computed_tokens(microbatches * self.placement.grid.replicas)

    def count_microbatches(self, microbatch_tokens: int, load: float = 1.0) -> int:
        """Counts the microbatches of each replica, in a step with `load` times the mean step's tokens."""
        return self._counter.for_training(self.step(load), microbatch_tokens)

    @cached_property
    def _counter(self) -> MicrobatchCounter:
        overlap = self.placement.overlap(self.corpus.workload, self.settings.link)
        return MicrobatchCounter(self.settings.parallelism, self.schedule, overlap)

    def with_codec(self) -> "Scenario":
        """Returns the scenario with `link_token_bytes` and `auto_codec` set, as a run would set them."""
        if not self.schedule.has_link:
            return self
        from framework.link.codecs import choose_codec, is_auto, token_bytes  # It imports torch.

        width = self.param_index.architecture.stream_size
        codec = None
        if is_auto(self.settings):
            flops = self.placement.rank_flops(self.corpus.workload)
            busiest = max(own / device.flops for own, device in zip(flops, self.devices, strict=True))
            seconds_per_byte = 8e-6 / (self.settings.link.mbit_per_s or math.inf)
            codec = choose_codec(self.settings, width, seconds_per_byte, busiest / self.placement.grid.replicas)
        return replace(self, link_token_bytes=token_bytes(self.settings, width, codec), auto_codec=codec)

    def with_parallelism(
        self, option: str | None = None, arguments: Mapping[str, Any] | None = None, **values: Any
    ) -> "Scenario | None":
        """Returns the scenario with another `parallelism` option, `arguments` of its schedule, or other keys.

        It returns `None` if a run would refuse them.
        """
        try:
            # Hydra takes a tenth of a second, so it only chooses the option.
            settings = self.compose(f"parallelism={option}") if option else self.settings
            values.setdefault("schedule", {**settings.parallelism.schedule, **(arguments or {})})
            settings = replace(settings, parallelism=replace(settings.parallelism, **values))
            sizes = settings.parallelism
            if sizes.elastic and sizes.zero_stage and sizes.optimizer_replicas < 2:
                return None  # It could not continue without one of its replicas.
            schedule = build_schedule(sizes)
            check_layout(settings, schedule, self.param_index.architecture)
            varied = replace(self, settings=settings, schedule=schedule, option=option or self.option)
            return varied if varied.devices else None  # This machine may have too few.
        except UserError:
            return None

    @property
    def overrides(self) -> list[str]:
        """The overrides that turn the user's command into this scenario."""
        chosen = [f"parallelism={self.option}"] if self.option else []
        base = self.compose(*chosen)
        ours, given = ({**vars(each.parallelism), **each.parallelism.schedule} for each in (self.settings, base))
        changed = [
            f"parallelism.{key}={str(value).lower()}"
            for key, value in ours.items()
            if key != "schedule" and value != given[key]
        ]
        return changed if base == self.compose() else chosen + changed
