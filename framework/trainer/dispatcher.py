"""Decides how a batch goes through the pipeline: in which microbatches, and in what order."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from framework.data.batches import Packed, pack
from framework.data.samples import Sample, Samples
from framework.link.codecs import token_bytes
from framework.link.handshake import LinkQuality
from framework.schedules import Costs, Order
from framework.schedules.choice import build_schedule, count_microbatches
from framework.trainer.job import Job

_TOLERATED_DRIFT = 0.25
_EVALUATION_MICROBATCHES_PER_RANK = 8
"""In one round: enough to fill the pipeline, and few enough that progress shows."""


class Dispatcher:
    def __init__(self, job: Job, link: LinkQuality, peak_flops: float) -> None:
        """Only the first step is planned from `peak_flops`, that of all ranks; later ones from measurements."""
        self._settings, self._link = job.settings.parallelism, link
        self._schedule = build_schedule(self._settings)
        placement = job.ranks.placement
        self._replicas, self._topology = placement.grid.replicas, placement.topology
        self._token_bytes = token_bytes(job.settings, placement.architecture.hidden_size)
        rate = peak_flops / len(job.ranks.seats)
        self._token_costs = placement.shared_flops(job.dataset.workload).times(1 / (rate * self._replicas))
        self._orders: dict[int, tuple[Costs, Order]] = {}

    def plan(self, batch: Sequence[Sample]) -> tuple[Packed, Order]:
        tokens = sum(len(sample.tokens) for sample in batch)
        microbatches = count_microbatches(self._settings, self._schedule, len(batch), tokens)
        costs = self.costs(tokens / microbatches)
        if microbatches not in self._orders or _drifted(self._orders[microbatches][0], costs):
            self._orders[microbatches] = costs, self._topology.pruned(self._schedule.order(microbatches, costs))
        return pack(batch, microbatches, self._replicas), self._orders[microbatches][1]

    def observe(self, seconds: Costs, tokens: int) -> None:
        """Takes what a step of so many tokens cost."""
        self._token_costs = seconds.times(1 / tokens)

    def costs(self, microbatch_tokens: float) -> Costs:
        """For one microbatch of every replica, which have so many tokens between them."""
        return replace(
            self._token_costs.times(microbatch_tokens),
            link_delay=self._link.delay_s,
            link_transfer=self._link.seconds_per_byte * self._token_bytes * microbatch_tokens,
        )

    def evaluation_rounds(self, samples: Samples) -> Iterator[tuple[Packed, int]]:
        """Each with the number of its samples."""
        budget = self._settings.microbatch_tokens * self._replicas
        rounds = math.ceil(samples.lengths.sum() / (budget * _EVALUATION_MICROBATCHES_PER_RANK * self._schedule.pp))
        for numbers in np.array_split(range(len(samples)), min(rounds, len(samples))):
            wanted = max(math.ceil(samples.lengths[numbers].sum() / budget), self._schedule.preferred_microbatches())
            microbatches = min(wanted, math.ceil(len(numbers) / self._replicas))
            yield pack([samples[number] for number in numbers], microbatches, self._replicas), len(numbers)


def _drifted(old: Costs, new: Costs) -> bool:
    """Whether a stage's cost has changed by a good part of the slowest stage's."""
    before, after = old.per_stage(), new.per_stage()
    return max(abs(a - b) for a, b in zip(before, after, strict=True)) > _TOLERATED_DRIFT * max(before)
