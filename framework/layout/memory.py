"""Estimates each rank's memory during a step, and from that the largest microbatch that fits."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from framework.config.settings import NonNegative, ParallelismSettings, Positive, PrecisionSettings
from framework.layout.grid import RankBlock
from framework.layout.held_weights import HeldWeight, held_weights
from framework.layout.placement import Placement
from framework.model.spec.architecture import StageLayers
from framework.model.spec.layer_costs import LayerCosts
from framework.schedules import Action, Order, Schedule
from framework.schedules.choice import MicrobatchCounter
from framework.schedules.simulator import peak_held
from framework.schedules.step_size import StepSize

_FP32_BYTES = 4
_STREAMS = 2
"""The number of a layer's saved activations that are as wide as the residual stream."""
_TEMPORARY_STREAMS = 4
"""Temporary tensors of that width: the stage's output, the rows of it that the head takes, and their gradients."""
_MAX_LOGIT_ROWS = 8192

USABLE_SHARE = 0.85
"""The usable fraction of free memory. The rest is for fragmentation and for the libraries' workspaces."""
_MIN_TOKENS = 256
"""The size of a microbatch is a multiple of it."""
_CPU_TOKENS = 1024
_GPU_TOKENS = 65536
"""Beyond these two sizes, such a device gets no faster."""
_PREFIXES_ON_A_CPU = 4
"""Each microbatch computes a shared prefix again. So on a CPU it gets this many times the prefix more."""
HEAVY_STEP = 1.25
"""A step's tokens, as a multiple of the mean, for which the number of microbatches is planned."""


def logit_rows(vocab_size: int, tp: int, gpu_bytes: float | None) -> int:
    """Returns how many positions' logits the head holds at a time. `gpu_bytes` is the GPU's memory, if any.

    In 16 bits they take a 64th of a GPU. A CPU gets 128 MiB in fp32, which is enough for a fast matrix product.
    """
    logits = int(gpu_bytes) // 128 if gpu_bytes else 1 << 25
    return min(max(1, logits * tp // vocab_size), _MAX_LOGIT_ROWS)


@dataclass(frozen=True)
class MemoryEstimate:
    """Estimates the memory of each rank of one pipeline rank. The optimizer is assumed to be AdamW."""

    placement: Placement
    pp_rank: int
    parallelism: ParallelismSettings
    precision: PrecisionSettings
    """The precision, with `auto` resolved."""

    @cached_property
    def weights(self) -> list[HeldWeight]:
        stages = self.placement.topology.stages_of(self.pp_rank)
        return held_weights(self.placement, stages, self.parallelism, self.precision)

    def state_bytes(self) -> float:
        """Returns the bytes of weights, their low-precision copies, gradients, master weights and moments."""
        return sum(weight.elements * _state_bytes(weight) for weight in self.weights)

    def workspace_bytes(self, logit_rows: int) -> float:
        """Returns the temporary bytes that do not grow with tokens: those for a layer's weights, and logits."""
        units: defaultdict[int | str, float] = defaultdict(float)
        for weight in self.weights:
            units[weight.unit] += weight.unit_elements * _workspace_bytes(weight)
        has_head = self.pp_rank == self.placement.topology.stage_ranks[-1]
        logits = logit_rows * self.placement.architecture.vocab_size if has_head else 0
        # The reference kernel of the cross-entropy has a copy of the logits in fp32.
        return max(units.values()) + logits * (self.precision.product_bytes + _FP32_BYTES) / self._ranks.tp

    def token_bytes(self, actions: Iterable[Action]) -> float:
        """Returns the peak bytes of activations during these actions, for each token of a microbatch."""
        held = peak_held(actions, *self._kept_and_deferred_bytes)
        return (held * self.placement.grid.replicas / self._ranks.dp + self._temporary_bytes) / self._ranks.cp

    @cached_property
    def _kept_and_deferred_bytes(self) -> list[tuple[float, ...]]:
        own = {stage: self._stage_bytes(part) for stage, part in self.placement.stages_of(self.pp_rank).items()}
        return list(zip(*(own.get(stage, (0.0, 0.0)) for stage in range(self.placement.topology.stages)), strict=True))

    @cached_property
    def _temporary_bytes(self) -> float:
        """The bytes for a token that last only while one layer runs."""
        index = self.placement.param_index
        layers = [index.costs(layer) for layer in index.alike(range(index.architecture.num_layers))]
        elements = 2 * max(layer.largest_matmul(self._ranks.tp) for layer in layers)
        if self._ranks.ep > 1:  # Tokens that go to other ranks' experts are there twice more: as they came, and sorted.
            choices = max(block.experts_per_token for layer in layers for block in layer.blocks)
            elements += 2 * choices * index.architecture.hidden_size
        temporary = elements * self.precision.product_bytes + _TEMPORARY_STREAMS * self._stream_bytes
        in_blocks = (block.temporary_activations(self._ranks.tp) for layer in layers for block in layer.blocks)
        temporary += _FP32_BYTES * max(in_blocks, default=0)
        if self.parallelism.recompute or index.forward_only_layers:
            temporary += max(map(self._layer_bytes, layers))
        return temporary

    @property
    def _ranks(self) -> RankBlock:
        return self.placement.grid.blocks[self.pp_rank]

    @property
    def _stream_bytes(self) -> float:
        shards = self._ranks.tp if self.parallelism.sequence_parallel else 1
        return self.placement.architecture.stream_size * self.precision.param_bytes / shards

    def _layer_bytes(self, layer: LayerCosts) -> float:
        tp = self._ranks.tp
        elements = layer.saved_activations(tp)
        if self._ranks.cp > 1:  # Attention's output is kept in both layouts, and keys and values may be repeated.
            for block in layer.blocks:
                elements += sum(block.cp_exchange(tp, self._ranks.cp)) - block.cp_exchange(tp, 1)[0]
        return _STREAMS * self._stream_bytes + elements * self.precision.product_bytes

    def _stage_bytes(self, part: StageLayers) -> tuple[float, float]:
        """Returns the bytes that a stage keeps for a token before its input gradient, and after."""
        index = self.placement.param_index
        trained = index.alike(layer for layer in part.layers if layer >= index.forward_only_layers)
        layers = [(index.costs(layer), count) for layer, count in trained.items()]
        mtp_depths = index.architecture.mtp_num_layers if part.has_head else 0
        if mtp_depths:
            layers.append((index.costs(None), 1))
        kept = self._stream_bytes * (1 + _TEMPORARY_STREAMS * mtp_depths)
        deferred = 0.0
        for layer, count in layers:
            kept += count * (self._stream_bytes if self.parallelism.recompute else self._layer_bytes(layer))
            deferred += count * layer.deferred_activations(self._ranks.tp) * self.precision.product_bytes
        return kept if index.has_backward(part) else 0.0, deferred


def _state_bytes(weight: HeldWeight) -> float:
    """The bytes that a rank holds between steps, for each element of a weight."""
    whole = 0.0 if weight.gathers else weight.stored_bytes + weight.copy_bytes
    if not weight.learns:
        return weight.stored_bytes / weight.shards if weight.gathers else whole
    moments = 2 * _FP32_BYTES / weight.shards
    master = _FP32_BYTES / weight.shards if weight.gathers or weight.stored_bytes < _FP32_BYTES else 0
    gradient = _FP32_BYTES / weight.shards if weight.frees_gradient else _FP32_BYTES
    return whole + master + moments + gradient


def _workspace_bytes(weight: HeldWeight) -> float:
    """The further bytes for each element while its unit runs. Two layers are gathered at a time, and three reduced."""
    gathered = weight.stored_bytes + weight.copy_bytes if weight.gathers else 0
    reduced = weight.reduced_bytes if weight.learns and weight.shards * weight.copies > 1 else 0
    if isinstance(weight.unit, str):  # Alone in its bucket, an embedding is copied only to be cast.
        return gathered + reduced if reduced < _FP32_BYTES else gathered
    gather_buffer = weight.stored_bytes if weight.shards > 1 else 0
    return (weight.dequantized_bytes or _FP32_BYTES) + 2 * (gathered + gather_buffer) + 3 * reduced


class MemoryDemand(NamedTuple):
    """One rank's free memory, and the memory that it needs for steps of a given order."""

    memory: str
    """An id that is equal for the ranks that share a device's memory."""
    is_gpu: bool
    free_bytes: NonNegative
    fixed_bytes: NonNegative
    """The bytes that it has yet to allocate, whatever the size of a microbatch."""
    token_bytes: Positive
    frame_tokens: Positive | None
    """The tokens that fit into a frame of the link, if there is one."""
    snapshot_bytes: NonNegative = 0
    """The further bytes if it keeps a snapshot of its state on its GPU, and not in host memory."""

    def with_snapshot(self) -> "MemoryDemand":
        return self._replace(fixed_bytes=self.fixed_bytes + self.snapshot_bytes, snapshot_bytes=0)


@dataclass(frozen=True)
class MicrobatchSize:
    tokens: int
    """The value for `parallelism.microbatch_tokens`."""
    fitting: float
    """The most tokens that the memory would allow."""
    demands: Sequence[MemoryDemand]
    """Each rank's, for the order that was planned."""

    def has_room(self, token_bytes: Sequence[float], tokens: float) -> bool:
        """Whether another order, with these bytes a token on each rank, fits `tokens` or as many as the first did."""
        others = [demand._replace(token_bytes=own) for demand, own in zip(self.demands, token_bytes, strict=True)]
        return _capacity(others) >= min(tokens, _capacity(self.demands))


def size_microbatches(
    settings: ParallelismSettings,
    schedule: Schedule,
    step: StepSize,
    longest: int,
    order: Callable[[int], Order],
    demands: Callable[[Order], Sequence[MemoryDemand]],
) -> MicrobatchSize:
    """Finds the largest microbatches that fit a heavy step, even if it shares nothing.

    Smaller ones are more, so more of them may be in flight.
    """
    heavy = StepSize(step.samples, HEAVY_STEP * step.tokens)
    on_a_cpu = _CPU_TOKENS + _PREFIXES_ON_A_CPU * step.for_packing().mean_prefix
    tokens = _GPU_TOKENS
    microbatches = 0
    while (needed := MicrobatchCounter(settings, schedule).for_training(heavy, tokens)) > microbatches:
        microbatches = needed
        ranks = demands(order(microbatches))
        capacity = _capacity(ranks)
        # The setting bounds the mean. Packing exceeds that by less than a sample, and by less than the mean itself.
        fitting = max(capacity - longest, capacity / 2)
        most = min(fitting, tokens, _GPU_TOKENS if any(rank.is_gpu for rank in ranks) else on_a_cpu)
        tokens = _MIN_TOKENS * max(1, int(most // _MIN_TOKENS))
    return MicrobatchSize(tokens, fitting, ranks)


def largest_microbatch(mean: float, longest: int) -> float:
    """Bounds the tokens of a packed microbatch. It is the inverse of `fitting` in `size_microbatches`."""
    return max(longest, mean + min(longest, mean))


def _capacity(ranks: Sequence[MemoryDemand]) -> float:
    """Returns the tokens of the largest microbatch that fits on all ranks."""
    limits = [rank.frame_tokens for rank in ranks if rank.frame_tokens]
    for memory in {rank.memory for rank in ranks}:
        sharing = [rank for rank in ranks if rank.memory == memory]
        room = USABLE_SHARE * min(rank.free_bytes for rank in sharing) - sum(rank.fixed_bytes for rank in sharing)
        limits.append(room / sum(rank.token_bytes for rank in sharing))
    return max(0, min(limits))
