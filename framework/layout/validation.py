"""Checks that the sizes of `parallelism` fit each other, the model, and the ranks that torchrun has started."""

import math

from framework.config.settings import ParallelismSettings, RankSettings
from framework.errors import UserError
from framework.layout.balance import check_layers
from framework.layout.grid import Grid
from framework.layout.optimizer_layout import check_optimizer_layout
from framework.model.spec.architecture import Architecture
from framework.model.spec.blocks import BlockSpec, all_blocks
from framework.model.spec.transformers_model import TransformersModel
from framework.schedules import Schedule, Topology
from framework.schedules.choice import check_microbatches


def check_layout(settings: RankSettings, schedule: Schedule, model: Architecture) -> None:
    """Checks the layout against itself, the batch size, the model and the optimizer."""
    parallelism = settings.parallelism
    _check_replicas(parallelism, schedule.topology)
    check_microbatches(parallelism, schedule, settings.trainer.batch_size)
    check_layers(parallelism.layers, schedule.topology, model.num_layers)
    if model.transformers:
        _check_transformers_layers(parallelism, schedule.topology, model.transformers)
    _check_model_split(parallelism, model)
    check_optimizer_layout(settings, schedule.topology)


def _check_replicas(settings: ParallelismSettings, topology: Topology) -> None:
    if not topology.has_link and (settings.edge_dp, settings.edge_cp, settings.edge_tp) != (1, 1, 1):
        raise UserError("parallelism.edge_dp, .edge_cp and .edge_tp need an edge. Choose parallelism=ldt.")
    dp = settings.dp
    ep = settings.ep
    copies = settings.optimizer_replicas
    for key in "edge_dp", "optimizer_replicas", "ep":
        size = getattr(settings, key)
        if dp % size:
            raise UserError(f"parallelism.{key}={size} does not divide parallelism.dp={dp}. Try {_divisors(dp)}.")
    if dp // ep % copies:
        raise UserError(
            f"parallelism.optimizer_replicas={copies} does not divide the {dp // ep} replicas that have each expert at "
            f"dp={dp} and ep={ep}. Try {_divisors(dp // ep)}, or lower parallelism.ep."
        )
    if settings.elastic and 1 < ep == dp:
        raise UserError(
            f"parallelism.elastic=true cannot shrink this run: at ep={ep}, it takes all its dp={dp} replicas to hold "
            f"the experts. Set parallelism.dp={2 * ep} or more, lower parallelism.ep, or set parallelism.elastic=false."
        )


def check_world(settings: ParallelismSettings, topology: Topology, site: str, world_size: int | None) -> None:
    def product(*keys: str) -> str:
        sizes = {key: getattr(settings, key) for key in keys}
        return " x ".join(f"{key}={size}" for key, size in sizes.items() if size > 1 or not key.endswith("cp"))

    needed = len(Grid.of(topology, settings).started(site))
    if world_size and (world_size < needed or (world_size > needed and not settings.elastic)):
        pp = f"(pp={settings.pp} - 1)" if topology.has_link else f"pp={settings.pp}"
        sizes = []
        if topology.has_link and site != "cloud":
            sizes.append(product("edge_dp", "edge_cp", "edge_tp"))
        if site != "edge":
            sizes.append(f"{pp} x {product('dp', 'cp', 'tp')}")
        raise UserError(
            f"torchrun has started {world_size} ranks, but the layout has {needed}: {' + '.join(sizes)}. Change those "
            "keys of parallelism, or --nnodes and --nproc-per-node."
        )


def _check_transformers_layers(settings: ParallelismSettings, topology: Topology, model: TransformersModel) -> None:
    for key in "tp", "cp", "ep", "edge_tp", "edge_cp":
        if getattr(settings, key) > 1:
            raise UserError(
                f"parallelism.{key}={getattr(settings, key)} needs one of Horseshoe's own families, and this model "
                "runs through the layers of `transformers`. Set it to 1, and use a pipeline or parallelism.zero_stage."
            )
    if model.obstacle_to_splitting and topology.stages > 1:
        raise UserError(
            f"This model cannot be split into stages: {model.obstacle_to_splitting}. Choose parallelism=single, which "
            "still takes parallelism.dp and parallelism.zero_stage."
        )
    if model.obstacle_to_splitting and settings.recompute:
        raise UserError(f"parallelism.recompute=true does not work with this model: {model.obstacle_to_splitting}.")


def _check_model_split(settings: ParallelismSettings, model: Architecture) -> None:
    """Checks that the model's blocks can be split by `tp`, `cp` and `ep`."""
    blocks = all_blocks(model)
    for prefix, tp, cp in ("", settings.tp, settings.cp), ("edge_", settings.edge_tp, settings.edge_cp):
        _check_tensor_split(f"{prefix}tp", tp, blocks)
        if cp > 1 and any(block.needs_whole_samples for block in blocks):
            raise UserError(
                f"parallelism.{prefix}cp={cp} splits samples, but the model's recurrent layers need them whole. Set it "
                f"to 1, and use parallelism.{prefix}tp or parallelism.recompute."
            )
        heads = min((block.cp_heads for block in blocks if block.cp_heads), default=math.inf)
        if cp * tp > heads:
            per_rank = f", or {heads // tp} for each of {prefix}tp={tp} ranks" if tp > 1 else ""
            raise UserError(
                f"parallelism.{prefix}cp={cp} needs an attention head for each rank, but the model has {heads}"
                f"{per_rank}. Try {heads // tp} or less."
            )
    if settings.ep > 1 and not model.num_moe_experts:
        raise UserError(f"parallelism.ep={settings.ep} spreads experts, but the model has none. Set parallelism.ep=1.")
    if model.num_moe_experts and model.num_moe_experts % settings.ep:
        raise UserError(
            f"parallelism.ep={settings.ep} must divide the model's {model.num_moe_experts} experts. "
            f"Try {_divisors(math.gcd(model.num_moe_experts, settings.dp))}."
        )


def _check_tensor_split(key: str, tp: int, blocks: list[BlockSpec]) -> None:
    sizes = dict.fromkeys(size for block in blocks for size in block.tp_sizes())
    common = math.gcd(*(size for _, size in sizes))
    if common % tp:
        listed = " and ".join(f"{name} ({size})" for name, size in sizes)
        raise UserError(f"parallelism.{key}={tp} must divide the model's {listed}. Try {_divisors(common)}.")


def _divisors(number: int) -> str:
    return " or ".join(str(divisor) for divisor in range(1, number + 1) if number % divisor == 0)
