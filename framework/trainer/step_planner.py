"""Decides how a batch goes through the pipeline: in which microbatches, and in what order."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from framework.data.samples import Sample
from framework.data.store.packing import Packed, pack
from framework.data.store.prefix_tree import PrefixTree
from framework.layout.memory import HEAVY_STEP, MemoryEstimate, MicrobatchSize, largest_microbatch, size_microbatches
from framework.link.codecs import AutoOption, choose_codec, is_auto, token_bytes
from framework.model.spec.sharing import sharing_of
from framework.protocol.commands import ChooseCodec, KeepSnapshotsOnGpu
from framework.schedules import Costs, Order
from framework.schedules.choice import (
    EVALUATION_MICROBATCHES_PER_RANK,
    MicrobatchCounter,
    build_schedule,
)
from framework.system.terminal import console, print_warning
from framework.trainer.engine import Engine
from framework.trainer.job import Job

_TOLERATED_DRIFT = 0.25
_TYPICAL_MFU = 0.5
_RESUMING_SLACK = 1.1
"""A resumed run spends some of the memory's margin to keep the size of its microbatches."""


class StepPlanner:
    """Packs each batch into microbatches, and orders their actions by the latest costs of stages and link."""

    def __init__(self, job: Job, engine: Engine, recorded: Mapping[str, Any]) -> None:
        """Only the first step is planned from the ranks' peak speed; later ones from measurements.

        `recorded` is the checkpoint's state, with the values that its `auto` settings had.
        """
        self._settings = job.settings.parallelism
        self._engine = engine
        self._schedule = build_schedule(self._settings)
        placement = job.ranks.placement
        overlap = placement.overlap(job.workload, job.settings.link)
        self._counter = MicrobatchCounter(self._settings, self._schedule, overlap)
        self._replicas = placement.grid.replicas
        self._topology = placement.topology
        blocks = (placement.grid.blocks[rank] for rank in self._topology.stage_ranks)
        rates = [min(engine.rank_flops[rank] for rank in block.ranks) * self._replicas for block in blocks]
        self._estimated_costs = placement.flops_per_rank(job.workload).times([1 / rate for rate in rates])
        self._token_costs = self._estimated_costs
        self.codec: AutoOption | None = None
        """The codec that `link/codec=auto` has chosen."""
        if self._topology.has_link and is_auto(job.settings):
            self.codec = self._choose_codec(job, recorded.get("codec"))
        self._token_bytes = token_bytes(job.settings, placement.architecture.stream_size, self.codec)
        self._orders: dict[int, tuple[Costs, Order]] = {}
        self._job = job
        self._sized: MicrobatchSize | None = None
        """What `microbatch_tokens=auto` has found."""
        self._step = job.workload.step(job.settings.trainer.batch_size)
        shares = job.settings.trainer.share_prefixes
        self._training_sharing = sharing_of(placement.param_index, training=True) if shares else None
        self._inference_sharing = sharing_of(placement.param_index, training=False) if shares else None
        self.shares = self._training_sharing is not None
        """Whether the samples of a microbatch compute a common prefix once, in training."""
        if self._settings.microbatch_tokens == "auto":
            self.microbatch_tokens = self._size_microbatches(job, engine, recorded.get("microbatch_tokens"))
        else:
            self.microbatch_tokens = self._settings.microbatch_tokens

    def plan(self, batch: Sequence[Sample]) -> tuple[Packed, Order]:
        tree = PrefixTree(batch, self._training_sharing)
        microbatches = self._counter.for_training(tree.size, self.microbatch_tokens, self._fewest_that_fit(tree, batch))
        packed = pack(tree, microbatches, self._replicas)
        costs = self.costs(packed.computed_tokens / microbatches)
        if microbatches not in self._orders or _drifted(self._orders[microbatches][0], costs):
            order = self._topology.pruned(self._schedule.order(microbatches, costs))
            if not self._fits(order, microbatches):
                order = self._first_order(microbatches)
            self._orders[microbatches] = costs, order
        return packed, self._orders[microbatches][1]

    def observe(self, seconds: Costs, tokens: int) -> None:
        """Records what a step of so many computed tokens has cost."""
        self._token_costs = seconds.times(1 / tokens)

    def costs(self, microbatch_tokens: float, token_costs: Costs | None = None) -> Costs:
        """The costs of one microbatch of every replica, which have so many tokens between them."""
        link = self._engine.link
        return replace(
            (token_costs or self._token_costs).times(microbatch_tokens),
            link_delay=link.delay_s,
            link_transfer=link.seconds_per_byte * self._token_bytes * microbatch_tokens,
        )

    def rounds(self, lengths: np.ndarray) -> list[range]:
        """Divides many samples of these lengths into rounds of inference, between which a caller can report or stop."""
        round_tokens = self.microbatch_tokens * self._replicas * EVALUATION_MICROBATCHES_PER_RANK * self._schedule.pp
        count = min(math.ceil(lengths.sum() / round_tokens), len(lengths))
        return [range(numbers[0], numbers[-1] + 1) for numbers in np.array_split(range(len(lengths)), count)]

    def pack_for_inference(self, samples: Sequence[Sample]) -> Packed:
        tree = PrefixTree(samples, self._inference_sharing)
        count = self._counter.for_inference(tree.size, self.microbatch_tokens, self._fewest_that_fit(tree, samples))
        return pack(tree, count, self._replicas)

    def _fewest_that_fit(self, tree: PrefixTree, samples: Sequence[Sample]) -> int:
        """A microbatch may have to repeat more of a prefix than is usual, and must fit the memory even so."""
        longest = max(len(sample.tokens) for sample in samples)
        return tree.fewest_microbatches(largest_microbatch(self.microbatch_tokens, longest))

    def _fits(self, order: Order, microbatches: int) -> bool:
        """Whether the memory has room for an order other than that for which the microbatches were sized."""
        if self._sized is None:
            return True
        grid = self._job.ranks.placement.grid
        token_bytes = [estimate.token_bytes(own) for estimate, own in zip(self._estimates, order, strict=True)]
        mean = min(self.microbatch_tokens, HEAVY_STEP * self._step.tokens / self._replicas / microbatches)
        by_rank = [token_bytes[grid.position(rank).pp_rank] for rank in grid.ranks]
        return self._sized.has_room(by_rank, largest_microbatch(mean, self._job.longest_sample))

    @functools.cached_property
    def _estimates(self) -> list[MemoryEstimate]:
        """For each pipeline rank, at the precision that its site has chosen."""
        placement = self._job.ranks.placement
        precision = self._job.settings.precision
        has_bf16 = [self._engine.ranks[block.first]["precision"] != "fp32" for block in placement.grid.blocks]
        return [
            MemoryEstimate(placement, pp_rank, self._settings, precision.resolved(has))
            for pp_rank, has in enumerate(has_bf16)
        ]

    def _first_order(self, microbatches: int) -> Order:
        """The order for the costs that were estimated at the start, for which the microbatches were sized."""
        costs = self.costs(
            self._step.computed_tokens(microbatches * self._replicas) / microbatches, self._estimated_costs
        )
        return self._topology.pruned(self._schedule.order(microbatches, costs))

    def _choose_codec(self, job: Job, recorded: AutoOption | None) -> AutoOption:
        link = self._engine.link
        busiest = max(self._topology.sum_by_rank(self._estimated_costs.per_stage()))
        width = job.ranks.placement.architecture.stream_size
        name = recorded or choose_codec(job.settings, width, link.seconds_per_byte, busiest / _TYPICAL_MFU)
        self._engine.client.tell(ChooseCodec(name))
        reason = "as before" if recorded else f"for {link.mbit_per_s:,.0f} Mbit/s"
        console().print(f"Codec  {name}, {reason}")
        return name

    def _size_microbatches(self, job: Job, engine: Engine, recorded: int | None) -> int:
        longest = job.longest_sample
        sized = functools.partial(
            size_microbatches, self._settings, self._schedule, self._step, longest, self._first_order
        )
        size = sized(engine.memory_demands)
        if job.ranks.snapshots:  # They stay on the GPUs if a step's microbatches need not get smaller for that.
            tighter = sized(lambda order: [demand.with_snapshot() for demand in engine.memory_demands(order)])
            if tighter.fitting >= max(longest, min(size.tokens, HEAVY_STEP * self._step.tokens / self._replicas)):
                engine.client.tell(KeepSnapshotsOnGpu())
                size = tighter
        self._sized = size
        if recorded and recorded > max(size.tokens, size.fitting * _RESUMING_SLACK):
            print_warning(f"Microbatches of {recorded:,} tokens no longer fit. They now have {size.tokens:,}.")
            return size.tokens
        return recorded or size.tokens


def _drifted(old: Costs, new: Costs) -> bool:
    """Whether a stage's cost or the link's has changed by a good part of the largest of those."""
    before, after = ([*costs.per_stage(), costs.link_delay, costs.link_transfer] for costs in (old, new))
    return max(abs(a - b) for a, b in zip(before, after, strict=True)) > _TOLERATED_DRIFT * max(before)
