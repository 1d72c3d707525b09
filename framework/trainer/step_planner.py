"""Decides how a batch goes through the pipeline: in which microbatches, and in what order."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from framework.data.batches import Packed, pack
from framework.data.samples import Sample, TokenizedSamples
from framework.layout.memory import size_microbatches
from framework.link.codecs import token_bytes
from framework.schedules import Costs, Order
from framework.schedules.choice import build_schedule, count_microbatches
from framework.schedules.planner import in_flight
from framework.system.terminal import print_warning
from framework.trainer.engine import Engine
from framework.trainer.job import Job

_TOLERATED_DRIFT = 0.25
_RESUMING_SLACK = 1.1
"""A resumed run spends some of the memory's margin to keep the size of its microbatches."""
_EVALUATION_MICROBATCHES_PER_RANK = 8
"""In one round: enough to fill the pipeline, and few enough that progress shows."""


class StepPlanner:
    """Packs each batch into microbatches, and orders their actions by the stages' latest costs."""

    def __init__(self, job: Job, engine: Engine, recorded_tokens: int | None) -> None:
        """Only the first step is planned from the ranks' peak speed; later ones from measurements.

        `recorded_tokens` is what `microbatch_tokens=auto` came to before this run resumed.
        """
        self._settings, self._link = job.settings.parallelism, engine.link
        self._schedule = build_schedule(self._settings)
        placement = job.ranks.placement
        self._replicas, self._topology = placement.grid.replicas, placement.topology
        self._token_bytes = token_bytes(job.settings, placement.architecture.hidden_size)
        rate = engine.peak_flops / len(job.ranks.assignments)
        self._foreseen = placement.flops_per_rank(job.dataset.workload).times(1 / (rate * self._replicas))
        self._token_costs = self._foreseen
        self._orders: dict[int, tuple[Costs, Order]] = {}
        self._most_in_flight = math.inf
        self._step_tokens = job.settings.trainer.batch_size * job.dataset.workload.sample_tokens
        given = self._settings.microbatch_tokens
        self.microbatch_tokens = self._size_microbatches(job, engine, recorded_tokens) if given == "auto" else given

    def plan(self, batch: Sequence[Sample]) -> tuple[Packed, Order]:
        tokens = sum(len(sample.tokens) for sample in batch)
        microbatches = count_microbatches(self._settings, self._schedule, len(batch), tokens, self.microbatch_tokens)
        costs = self.costs(tokens / microbatches)
        if microbatches not in self._orders or _drifted(self._orders[microbatches][0], costs):
            order = self._topology.pruned(self._schedule.order(microbatches, costs))
            if in_flight(order, self._topology) > self._most_in_flight:
                order = self._first_order(microbatches)
            self._orders[microbatches] = costs, order
        return pack(batch, microbatches, self._replicas), self._orders[microbatches][1]

    def observe(self, seconds: Costs, tokens: int) -> None:
        """Records what a step of so many tokens has cost."""
        self._token_costs = seconds.times(1 / tokens)

    def costs(self, microbatch_tokens: float, token_costs: Costs | None = None) -> Costs:
        """The costs of one microbatch of every replica, which have so many tokens between them."""
        return replace(
            (token_costs or self._token_costs).times(microbatch_tokens),
            link_delay=self._link.delay_s,
            link_transfer=self._link.seconds_per_byte * self._token_bytes * microbatch_tokens,
        )

    def evaluation_rounds(self, samples: TokenizedSamples) -> Iterator[tuple[Packed, int]]:
        """Packs the samples into rounds, and yields each with the number of its samples."""
        budget = self.microbatch_tokens * self._replicas
        rounds = math.ceil(samples.lengths.sum() / (budget * _EVALUATION_MICROBATCHES_PER_RANK * self._schedule.pp))
        for numbers in np.array_split(range(len(samples)), min(rounds, len(samples))):
            wanted = max(math.ceil(samples.lengths[numbers].sum() / budget), self._schedule.preferred_microbatches())
            microbatches = min(wanted, math.ceil(len(numbers) / self._replicas))
            yield pack([samples[number] for number in numbers], microbatches, self._replicas), len(numbers)

    def _first_order(self, microbatches: int) -> Order:
        """The order for the costs that were estimated at the start, for which the microbatches were sized."""
        costs = self.costs(self._step_tokens / microbatches, self._foreseen)
        return self._topology.pruned(self._schedule.order(microbatches, costs))

    def _size_microbatches(self, job: Job, engine: Engine, recorded: int | None) -> int:
        longest = max(int(samples.lengths.max()) for samples in job.dataset.splits.values())
        batch = job.settings.trainer.batch_size, job.dataset.workload.sample_tokens, longest
        size = size_microbatches(self._settings, self._schedule, *batch, self._first_order, engine.memory_demands)
        self._most_in_flight = size.most_in_flight
        if recorded and recorded > max(size.tokens, size.fitting * _RESUMING_SLACK):
            print_warning(f"Microbatches of {recorded:,} tokens no longer fit. They now have {size.tokens:,}.")
            return size.tokens
        return recorded or size.tokens


def _drifted(old: Costs, new: Costs) -> bool:
    """Whether a stage's cost has changed by a good part of the slowest stage's."""
    before, after = old.per_stage(), new.per_stage()
    return max(abs(a - b) for a, b in zip(before, after, strict=True)) > _TOLERATED_DRIFT * max(before)
