"""What a run would cost, worked out on paper from its placement and from rates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from framework.link.codecs import token_bytes
from framework.model.architecture import StageLayers
from framework.placement import Placement, Workload
from framework.schedules import Schedule
from framework.schedules.checker import check
from framework.schedules.choice import count_microbatches
from framework.schedules.simulator import Simulation, simulate
from framework.schedules.spans import UPDATE, Span
from framework.settings import Settings

_FP32_BYTES = 4
_STREAMS = 2
"""Of the tensors that a layer keeps, so many are as wide as the residual stream."""
_UPDATE_PASSES = 10
"""Over a rank's parameters: AdamW reads four tensors and writes three, and the statistics read three."""


@dataclass(frozen=True)
class Rates:
    """What one rank's device sustains."""

    flops: float
    memory_bytes_per_second: float


@dataclass(frozen=True)
class Forecast:
    """Its `rank` is a pipeline rank, and stands for each of the ranks that play it."""

    settings: Settings
    placement: Placement
    microbatches: int
    microbatch_tokens: float
    simulation: Simulation

    def state_bytes(self, rank: int) -> float:
        """The weights, their gradients and AdamW's moments, in a step."""
        block, stage = self.placement.grid.blocks[rank], self.settings.parallelism.zero_stage
        number, whole = self.settings.precision.param_bytes, block.shards > 1
        masters_and_moments = _FP32_BYTES * (2 + (number < _FP32_BYTES))
        weights = number * (1 / block.shards + whole * (stage < 3))
        training = (number + masters_and_moments) / block.shards + number * whole * (stage < 2)
        held, trained = self.placement.parameters(rank), self.placement.parameters(rank, trained=True)
        return (held * weights + trained * training) / block.tp

    def activation_bytes(self, rank: int) -> float:
        inventory, grid, parallelism = self.placement.inventory, self.placement.grid, self.settings.parallelism
        block, precision, width = grid.blocks[rank], self.settings.precision, inventory.architecture.hidden_size
        residual = width * precision.param_bytes / (block.tp if parallelism.sequence_parallel else 1)

        product_bytes = 4 if precision.dtype == "float32" else 2

        def in_layer(layer: int | None) -> float:
            return _STREAMS * residual + inventory.inner_activations(layer) * product_bytes / block.tp

        def in_stage(part: StageLayers) -> tuple[float, float]:
            """Before its input gradient, and after."""
            layers: list[int | None] = [layer for layer in part.layers if layer >= inventory.forward_only_layers]
            layers += [None] * (part.has_head and inventory.architecture.mtp_num_layers > 0)
            kept = len(layers) * residual if parallelism.recompute else sum(map(in_layer, layers))
            deferred = sum(inventory.deferred_activations(layer, block.tp) for layer in layers) * product_bytes
            return (kept + residual) * inventory.has_backward(part), deferred

        held = self.simulation.peak_activations(rank, *zip(*map(in_stage, self.placement.stages), strict=True))
        passing = parallelism.recompute or inventory.forward_only_layers > 0  # One layer's are there for a moment.
        at_work = max(map(in_layer, range(inventory.architecture.num_layers))) * passing
        return (held * grid.replicas / block.dp + at_work) * self.microbatch_tokens

    @property
    def step_tokens(self) -> float:
        return self.placement.grid.replicas * self.microbatches * self.microbatch_tokens

    @property
    def link_bytes(self) -> float:
        """Of one step, in both directions."""
        topology = self.placement.topology
        transfers = filter(None, (topology.output_of(played.action) for played in self.simulation.played))
        crossings = sum(topology.crosses_link(*topology.ends(transfer)) for transfer in transfers)
        return (
            crossings
            / self.microbatches
            * self.step_tokens
            * token_bytes(self.settings, self.placement.architecture.hidden_size)
        )

    def spans(self) -> list[Span]:
        end, update = self.simulation.step_seconds, self.simulation.costs.update
        firsts = [block.first for block in self.placement.grid.blocks]
        actions = [Span(firsts[p.rank], str(p.action), p.start, p.end) for p in self.simulation.played]
        return actions + [Span(rank, UPDATE, end - update, end) for rank in firsts]


def forecast(
    settings: Settings, schedule: Schedule, placement: Placement, workload: Workload, rates: Sequence[Rates]
) -> Forecast:
    """`rates` has an entry for each pipeline rank.

    All microbatches are taken to be of the same length, and communication within a site to take no time.
    """
    topology, grid, samples, link = placement.topology, placement.grid, settings.trainer.batch_size, settings.link
    microbatches = count_microbatches(settings.parallelism, schedule, samples, samples * workload.sample_tokens)
    tokens = samples * workload.sample_tokens / microbatches / grid.replicas

    costs = placement.shared_flops(workload).times([tokens / rates[rank].flops for rank in topology.stage_ranks])
    tensor_bits = 8 * tokens * grid.replicas * token_bytes(settings, placement.architecture.hidden_size)
    updates = (
        placement.parameters(rank, trained=True) / (block.tp * block.shards) / rates[rank].memory_bytes_per_second
        for rank, block in enumerate(grid.blocks)
    )
    costs = replace(
        costs,
        input_gradient=[cost * (1 + settings.parallelism.recompute) for cost in costs.input_gradient],
        link_delay=link.delay_ms / 1e3,
        link_transfer=tensor_bits / (link.mbit_per_s * 1e6) if link.mbit_per_s else 0.0,
        update=_UPDATE_PASSES * _FP32_BYTES * max(updates),
    )
    order = topology.pruned(schedule.order(microbatches, costs))
    check(order, topology, microbatches)
    return Forecast(settings, placement, microbatches, tokens, simulate(order, topology, costs))
