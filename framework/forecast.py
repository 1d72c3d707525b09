"""What a run would cost, worked out on paper from its placement and from rates."""

from collections.abc import Sequence
from dataclasses import dataclass

from framework.placement import Placement, Workload, count_microbatches
from framework.schedules import Costs, Schedule
from framework.schedules.checker import check
from framework.schedules.simulator import Simulation, simulate
from framework.schedules.spans import UPDATE, Span
from framework.settings import Settings

_BYTES = 4
_STATE_TENSORS = 4
"""A weight, its gradient, and AdamW's two moments."""
_UPDATE_PASSES = 10
"""Over a rank's parameters: AdamW reads four tensors and writes three, and the statistics read three."""


@dataclass(frozen=True)
class Rates:
    """What one rank's device sustains."""

    flops: float
    memory_bytes_per_second: float


@dataclass(frozen=True)
class Forecast:
    placement: Placement
    microbatches: int
    microbatch_tokens: float
    simulation: Simulation

    def state_bytes(self, rank: int) -> float:
        return self.placement.parameters(rank) * _STATE_TENSORS * _BYTES

    def activation_bytes(self, rank: int) -> float:
        model = self.placement.architecture
        numbers = [layers * model.layer_activations + model.hidden_size for layers in self.placement.layers]
        return self.simulation.peak_activations(rank, numbers) * self.microbatch_tokens * _BYTES

    @property
    def link_bytes(self) -> float:
        """Of one step, in both directions."""
        topology = self.placement.topology
        transfers = filter(None, (topology.output_of(played.action) for played in self.simulation.played))
        crossings = sum(topology.crosses_link(*topology.ends(transfer)) for transfer in transfers)
        return crossings * self.microbatch_tokens * self.placement.architecture.hidden_size * _BYTES

    def spans(self) -> list[Span]:
        end, update = self.simulation.step_seconds, self.simulation.costs.update
        actions = [Span(played.rank, str(played.action), played.start, played.end) for played in self.simulation.played]
        return actions + [Span(rank, UPDATE, end - update, end) for rank in range(self.placement.topology.ranks)]


def forecast(
    settings: Settings, schedule: Schedule, placement: Placement, workload: Workload, rates: Sequence[Rates]
) -> Forecast:
    """`rates` has an entry for each rank. All microbatches are taken to be of the same length."""
    topology, samples, link = placement.topology, settings.trainer.batch_size, settings.link
    microbatches = count_microbatches(settings.parallelism, schedule, samples, samples * workload.sample_tokens)
    tokens = samples * workload.sample_tokens / microbatches

    flops = placement.flops(workload).times(tokens)
    forward, input_gradient, weight_gradient = (
        [work / rates[rank].flops for work, rank in zip(kind, topology.stage_ranks, strict=True)]
        for kind in (flops.forward, flops.input_gradient, flops.weight_gradient)
    )
    tensor_bits = 8 * _BYTES * tokens * placement.architecture.hidden_size
    update_bytes = _UPDATE_PASSES * _BYTES
    costs = Costs(
        forward,
        input_gradient,
        weight_gradient,
        link_delay=link.delay_ms / 1e3,
        link_transfer=tensor_bits / (link.mbit_per_s * 1e6) if link.mbit_per_s else 0.0,
        update=max(
            update_bytes * placement.parameters(r) / rate.memory_bytes_per_second for r, rate in enumerate(rates)
        ),
    )
    order = schedule.order(microbatches, costs)
    check(order, topology, microbatches)
    return Forecast(placement, microbatches, tokens, simulate(order, topology, costs))
