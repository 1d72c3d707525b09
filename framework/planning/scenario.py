"""A run as it could be started: its settings, its data and its hardware, and variations of it."""

import functools
import json
import math
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from framework.config.settings import Settings
from framework.errors import UserError
from framework.layout.balance import check_layers, place
from framework.layout.memory import MemoryEstimate
from framework.layout.placement import Placement
from framework.layout.validation import check_model_split, check_replicas
from framework.model.hf.source import ModelSource
from framework.model.spec.parameter_index import ParameterIndex
from framework.planning.corpus import Corpus
from framework.planning.devices import Device
from framework.planning.hardware import Hardware
from framework.schedules import Schedule
from framework.schedules.choice import build_schedule, check_microbatches, count_microbatches

Changes = Mapping[str, Any]
"""Overrides as values. A key is `SECTION.KEY`, or the name of a config group."""


@dataclass(frozen=True)
class Scenario:
    """Everything from which a forecast is made."""

    settings: Settings
    schedule: Schedule
    model: ModelSource
    corpus: Corpus
    hardware: Hardware
    link_token_bytes: float
    compose: Callable[..., Settings]
    """Returns the settings of the user's command, with its arguments as further overrides."""
    changes: Changes = field(default_factory=dict)
    """How it differs from the user's command."""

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
        parallelism, precision = self.settings.parallelism, self.settings.precision
        return [
            MemoryEstimate(self.placement, pp_rank, parallelism, precision.resolved(device.has_bf16))
            for pp_rank, device in enumerate(self.devices)
        ]

    @property
    def step_tokens(self) -> float:
        return self.settings.trainer.batch_size * self.corpus.workload.sample_tokens

    def count_microbatches(self, microbatch_tokens: int, load: float = 1.0) -> int:
        """The microbatches of each replica, in a step with `load` times the mean step's tokens."""
        parallelism, samples = self.settings.parallelism, self.settings.trainer.batch_size
        return count_microbatches(parallelism, self.schedule, samples, load * self.step_tokens, microbatch_tokens)

    @property
    def overrides(self) -> list[str]:
        """`changes`, as the words to add to the user's command."""
        return [shlex.quote(_override(key, value)) for key, value in self.changes.items()]

    def rebased(self) -> "Scenario":
        """Returns the same run, with `changes` taken for a part of the user's command."""
        words = [_override(key, value) for key, value in self.changes.items()]
        return replace(self, compose=functools.partial(self.compose, *words), changes={})

    def changed(self, changes: Changes) -> "Scenario | None":
        """Returns the scenario with these further overrides, or `None` if a run would refuse them."""
        wanted = {**self.changes, **changes}
        needed = {key: option for key, option in wanted.items() if "." not in key}
        try:
            # Hydra takes a tenth of a second, so it only chooses the options of groups.
            settings = self.compose(*(_override(group, option) for group, option in needed.items()))
            needed = needed if settings != self.compose() else {}
            for key, value in wanted.items():
                if "." in key and (updated := _with_value(settings, key, value)) != settings:
                    settings, needed[key] = updated, value
            varied = replace(self._with_settings(settings), changes=needed)
            return varied if varied.devices else None  # This machine may have too few.
        except UserError:
            return None

    def automatic_codec(self) -> str | None:
        """What `link/codec=auto` would come to on this hardware, if that is the run's codec."""
        if not self.schedule.has_link:
            return None
        from framework.link.codecs import choose_codec, is_auto  # It imports torch.

        flops, link = self.placement.rank_flops(self.corpus.workload), self.settings.link
        busiest = max(own / device.flops for own, device in zip(flops, self.devices, strict=True))
        rates = 8e-6 / (link.mbit_per_s or math.inf), busiest / self.placement.grid.replicas
        width = self.param_index.architecture.hidden_size
        return choose_codec(self.settings, width, *rates) if is_auto(self.settings) else None

    def _with_settings(self, settings: Settings) -> "Scenario":
        old, model, index, token_bytes = self.settings, self.model, self.param_index, self.link_token_bytes
        schedule = _checked_schedule(settings, index)
        if settings.peft != old.peft:
            model = replace(model, adaptation=replace(model.adaptation, peft=settings.peft))
        if (settings.link.codec, settings.precision) != (old.link.codec, old.precision):
            token_bytes = link_token_bytes(settings, schedule, index)
        return replace(self, settings=settings, schedule=schedule, model=model, link_token_bytes=token_bytes)


def link_token_bytes(settings: Settings, schedule: Schedule, param_index: ParameterIndex) -> float:
    """The bytes of one token's hidden state on the link, or 0 if there is none."""
    if not schedule.has_link:
        return 0.0
    from framework.link.codecs import token_bytes  # It imports torch.

    return token_bytes(settings, param_index.architecture.hidden_size)


def _override(key: str, value: Any) -> str:
    return f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"


def _with_value(settings: Settings, key: str, value: Any) -> Settings:
    name, _, key = key.partition(".")
    section = getattr(settings, name)
    # The keys of `parallelism` that only some schedules have are the schedule's own.
    changes = {key: value} if hasattr(section, key) else {"schedule": section.schedule | {key: value}}
    return replace(settings, **{name: replace(section, **changes)})


def _checked_schedule(settings: Settings, param_index: ParameterIndex) -> Schedule:
    """Builds the schedule, after those of a launch's checks that concern the layout."""
    parallelism, model = settings.parallelism, param_index.architecture
    schedule = build_schedule(parallelism)
    check_replicas(parallelism, schedule.topology)
    check_layers(parallelism.layers, schedule.topology, model.num_layers)
    check_model_split(parallelism, model)
    check_microbatches(parallelism, schedule, settings.trainer.batch_size)
    return schedule
