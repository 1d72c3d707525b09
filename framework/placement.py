"""Which layers each stage gets, and how many microbatches a step has."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from framework.components import build
from framework.errors import UserError
from framework.grid import Block, Grid
from framework.model.architecture import EMBEDDING, Architecture, StageLayers
from framework.model.inventory import Inventory
from framework.model.pieces import Piece
from framework.schedules import Costs, Schedule, Topology
from framework.settings import ParallelismSettings


@dataclass(frozen=True)
class Workload:
    """What a typical sample looks like. It decides how heavy attention and the head are."""

    sample_tokens: float
    supervised_share: float


@dataclass(frozen=True)
class Placement:
    inventory: Inventory
    topology: Topology
    layers: tuple[int, ...]
    """How many each stage holds."""
    grid: Grid

    @property
    def architecture(self) -> Architecture:
        return self.inventory.architecture

    @cached_property
    def stages(self) -> list[StageLayers]:
        return _stages(self.layers)

    def parts(self, pp_rank: int) -> dict[int, StageLayers]:
        return {stage: self.stages[stage] for stage in self.topology.stages_of(pp_rank)}

    def piece(self, parameter: str, rank: int) -> Piece:
        """What `rank`, which is one of its `holders`, has of the parameter with this global name."""
        block, position = self.grid.block(rank), self.grid.position(rank)
        piece = Piece.of(self.inventory[parameter], position.tp_rank, block.tp)
        return piece.shard(position.dp_rank % block.shards, block.shards)

    def holders(self, parameter: str) -> list[int]:
        """All the ranks that have a piece of it."""
        copies = [last for _, last in self.tied_pairs()] if parameter == EMBEDDING else []
        return [*self._home(parameter).ranks, *copies]

    def owners(self, parameter: str) -> list[int]:
        """Ranks whose pieces have each of its elements just once."""
        block = self._home(parameter)
        tp_ranks = range(1 if self.inventory[parameter].split is None else block.tp)
        return [block.rank(dp_rank, tp_rank) for dp_rank in range(block.shards) for tp_rank in tp_ranks]

    def has_copies(self, parameter: str) -> bool:
        return len(self.holders(parameter)) > len(self.owners(parameter))

    def tied_pairs(self) -> list[tuple[int, int]]:
        """Each rank with a piece of the embedding, and the rank that has a copy of that piece at the model's end."""
        first, last = self.grid.blocks[0], self.grid.blocks[self.topology.stage_ranks[-1]]
        needed = self.architecture.share_embeddings_and_output_weights or self.architecture.mtp_num_layers
        return list(zip(first.ranks, last.ranks, strict=True)) if needed and first != last else []

    def _home(self, parameter: str) -> Block:
        stage = next(stage for stage, part in enumerate(self.stages) if part.holds(parameter))
        return self.grid.blocks[self.topology.stage_ranks[stage]]

    def parameters(self, pp_rank: int, *, trained: bool = False) -> int:
        """Before they are split or sharded."""
        names, rank = self.inventory.trained if trained else self.inventory, self.grid.blocks[pp_rank].first
        return sum(self.inventory[name].size for name in names if rank in self.holders(name))

    def flops(self, workload: Workload) -> Costs:
        """For one token. The head does its forward pass and its gradients in the forward action."""
        stages = []
        for part in self.stages:
            layers = [self.inventory.layer_flops(layer, workload.sample_tokens) for layer in part.layers]
            if part.has_head:
                layers.append(self.inventory.layer_flops(None, workload.sample_tokens))
            head = self.inventory.head_flops * workload.supervised_share * part.has_head
            stages.append([sum(passes) for passes in zip((head, 0, 0), *layers, strict=True)])
        forward, input_gradient, weight_gradient = map(list, zip(*stages, strict=True))
        return Costs(forward, input_gradient, weight_gradient)

    def model_flops(self, lengths: Sequence[int], supervised_tokens: int) -> float:
        """What a step on samples of these lengths must compute. To recompute counts for nothing."""
        tokens = sum(lengths)
        workload = Workload(sum(length**2 for length in lengths) / tokens, supervised_tokens / tokens)
        return tokens * sum(self.flops(workload).per_stage())

    def rank_flops(self, workload: Workload) -> list[float]:
        """For each pipeline rank: what one of its ranks computes for a token of every replica."""
        stages = self.shared_flops(workload).per_stage()
        return [sum(stages[s] for s in self.topology.stages_of(rank)) for rank in range(self.topology.ranks)]

    def shared_flops(self, workload: Workload) -> Costs:
        """`flops` of one rank. Tensor-parallel ranks share them, and an edge rank may serve several replicas."""
        blocks = (self.grid.blocks[pp_rank] for pp_rank in self.topology.stage_ranks)
        return self.flops(workload).times([self.grid.replicas / len(block.ranks) for block in blocks])


def build_schedule(settings: ParallelismSettings) -> Schedule:
    schedule = build(Schedule, settings.schedule, "parallelism", pp=settings.pp)
    ranks = list(schedule.stage_ranks())
    if ranks[:1] != [0] or set(ranks) != set(range(settings.pp)) or (schedule.has_link and ranks[-1] != 0):
        raise UserError(
            f"{settings.schedule['_target_']} puts its stages on ranks {ranks}. Each of the {settings.pp} ranks "
            "needs a stage, and rank 0 must hold the first one and, across a link, also the last."
        )
    return schedule


def check_layers(layers: Sequence[int] | str, topology: Topology, total: int) -> None:
    """The stages at either end may be left without a layer, since they have the embedding or the head."""
    if total < topology.stages - 2:
        raise UserError(f"The model's {total} layers cannot fill {topology.stages} stages. Lower parallelism.pp.")
    if isinstance(layers, str):
        return
    if len(layers) != topology.stages:
        problem = f"has {len(layers)} entries, but this schedule has {topology.stages} stages"
    elif sum(layers) != total:
        problem = f"adds up to {sum(layers)}, but the model has {total} layers"
    elif 0 in layers[1:-1]:
        problem = "leaves a stage empty. Only the first and the last may have 0 layers"
    else:
        return
    example = _deal(topology, total, head=0.0)
    raise UserError(f"parallelism.layers={_listed(layers)} {problem}. Try {_listed(example)}, or auto.")


def place(inventory: Inventory, topology: Topology, settings: ParallelismSettings, workload: Workload) -> Placement:
    layers = _balance(inventory, topology, workload) if isinstance(settings.layers, str) else settings.layers
    topology = replace(topology, forward_only=sum(not inventory.has_backward(part) for part in _stages(layers)))
    return Placement(inventory, topology, tuple(layers), Grid.of(topology, settings))


def _stages(layers: Sequence[int]) -> list[StageLayers]:
    bounds = itertools.pairwise(itertools.accumulate(layers, initial=0))
    return [StageLayers(range(*bound), stage == 0, stage == len(layers) - 1) for stage, bound in enumerate(bounds)]


def _balance(inventory: Inventory, topology: Topology, workload: Workload) -> list[int]:
    """Deals the layers out as if they were alike. If they are not, it moves them while that evens the ranks out."""
    total = inventory.architecture.num_layers
    tokens = 0 if topology.has_link else workload.sample_tokens  # A cloud of its own knows no workload.
    costs = [sum(inventory.layer_flops(layer, tokens)) for layer in range(total)]
    head = inventory.head_flops * workload.supervised_share + sum(inventory.layer_flops(None, tokens))
    layers, last = _deal(topology, total, head * total / sum(costs)), topology.stages - 1

    def burdens(counts: Sequence[int]) -> list[float]:
        stages = [sum(costs[layer] for layer in part.layers) + head * part.has_head for part in _stages(counts)]
        ranks = range(topology.has_link, topology.ranks)
        return sorted((sum(stages[stage] for stage in topology.stages_of(rank)) for rank in ranks), reverse=True)

    while len(set(costs)) > 1:
        moves = (
            [count - (stage == giver) + (stage == taker) for stage, count in enumerate(layers)]
            for giver, taker in itertools.permutations(_takers(topology), 2)
            if layers[giver] > (0 < giver < last)
        )
        if (best := min([layers, *moves], key=burdens)) == layers:
            break
        layers = best
    return layers


def _takers(topology: Topology) -> range:
    """The stages that take as many layers as they can bear. The edge's do not."""
    return range(topology.has_link, topology.stages - topology.has_link)


def _deal(topology: Topology, total: int, head: float) -> list[int]:
    """Gives each layer to the lightest stage of the lightest rank. The head weighs as much as `head` layers."""
    last = topology.stages - 1
    layers = [int(0 < stage < last) for stage in range(topology.stages)]
    if topology.has_link:
        # A thin edge: one layer at either end, if the model can spare them.
        layers[0] = int(sum(layers) < total)
        layers[last] = int(sum(layers) < total)

    def weight(stage: int) -> float:
        return layers[stage] + head * (stage == last)

    def burden(stage: int) -> tuple[float, float]:
        return sum(map(weight, topology.stages_of(topology.stage_ranks[stage]))), weight(stage)

    while sum(layers) < total:
        layers[min(_takers(topology), key=burden)] += 1
    return layers


def check_microbatches(settings: ParallelismSettings, schedule: Schedule, batch_size: int) -> None:
    wanted, samples = settings.microbatches, batch_size // settings.dp
    each = f" for each of dp={settings.dp} replicas" * (settings.dp > 1)
    possible = [count for count in range(1, samples + 1) if schedule.accepts(count)]
    if not possible:
        fewest = next((count for count in range(samples + 1, 4096) if schedule.accepts(count)), "more")
        raise UserError(
            f"trainer.batch_size={batch_size} is too small: this schedule needs {fewest} "
            f"microbatch{'es' * (fewest != 1)} at pp={settings.pp}{each}, and none may be empty. Raise "
            f"trainer.batch_size or lower parallelism.{'dp' if each else 'pp'}."
        )
    if isinstance(wanted, str) or wanted in possible:
        return
    nearest = [count for count in possible if count < wanted][-1:] + [count for count in possible if count > wanted][:1]
    problem = (
        f"is more than the {samples} samples of trainer.batch_size{each}"
        if wanted > samples
        else f"does not suit this schedule at pp={settings.pp}"
    )
    raise UserError(f"parallelism.microbatches={wanted} {problem}. Try {' or '.join(map(str, nearest))}, or auto.")


def count_microbatches(settings: ParallelismSettings, schedule: Schedule, samples: int, tokens: float) -> int:
    """Of each replica, for a step of so many samples and tokens."""
    if isinstance(settings.microbatches, int):
        return settings.microbatches
    samples, tokens = samples // settings.dp, tokens / settings.dp
    wanted = max(schedule.preferred_microbatches(), math.ceil(tokens / settings.microbatch_tokens))
    counts = itertools.chain(range(wanted, samples + 1), range(min(wanted, samples), 0, -1))
    return next(filter(schedule.accepts, counts))


def _listed(layers: Sequence[int]) -> str:
    return f"[{','.join(map(str, layers))}]"
