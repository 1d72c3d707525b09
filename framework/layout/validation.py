"""Checks that the sizes of `parallelism` fit each other, the model, and the ranks that torchrun has started."""

import math

from framework.config.settings import ParallelismSettings
from framework.errors import UserError
from framework.layout.grid import Grid
from framework.model.spec.architecture import Architecture
from framework.schedules import Topology


def check_replicas(settings: ParallelismSettings, topology: Topology) -> None:
    if not topology.has_link and (settings.edge_dp, settings.edge_cp, settings.edge_tp) != (1, 1, 1):
        raise UserError("parallelism.edge_dp, .edge_cp and .edge_tp need an edge. Choose parallelism=ldt.")
    dp, ep, copies = settings.dp, settings.ep, settings.optimizer_replicas
    for key in "edge_dp", "optimizer_replicas", "ep":
        if dp % (size := getattr(settings, key)):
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
        return " x ".join(f"{key}={n}" for key in keys if (n := getattr(settings, key)) > 1 or not key.endswith("cp"))

    needed = len(Grid.of(topology, settings).started(site))
    if world_size and (world_size < needed or (world_size > needed and not settings.elastic)):
        pp = f"(pp={settings.pp} - 1)" if topology.has_link else f"pp={settings.pp}"
        sizes = [product("edge_dp", "edge_cp", "edge_tp")] * (topology.has_link and site != "cloud")
        sizes += [f"{pp} x {product('dp', 'cp', 'tp')}"] * (site != "edge")
        raise UserError(
            f"torchrun has started {world_size} ranks, but the layout has {needed}: {' + '.join(sizes)}. Change those "
            "keys of parallelism, or --nnodes and --nproc-per-node."
        )


def check_model_split(settings: ParallelismSettings, model: Architecture) -> None:
    """Checks that the model has the heads, the widths and the experts that `tp`, `cp` and `ep` divide."""
    layers = [model.of_layer(number) for number in range(model.num_layers)]
    for prefix in "", "edge_":
        _check_tensor_split(f"{prefix}tp", tp := getattr(settings, f"{prefix}tp"), layers)
        heads = min((layer.num_attention_heads for layer in layers if layer.num_attention_heads), default=math.inf)
        if (cp := getattr(settings, f"{prefix}cp")) * tp > heads:
            raise UserError(
                f"parallelism.{prefix}cp={cp} needs an attention head for each rank, but the model has {heads}"
                + f", or {heads // tp} for each of {prefix}tp={tp} ranks" * (tp > 1)
                + f". Try {heads // tp} or less."
            )
    if settings.ep > 1 and not model.num_moe_experts:
        raise UserError(f"parallelism.ep={settings.ep} spreads experts, but the model has none. Set parallelism.ep=1.")
    if (experts := model.num_moe_experts or 1) % settings.ep:
        raise UserError(
            f"parallelism.ep={settings.ep} must divide the model's {experts} experts. "
            f"Try {_divisors(math.gcd(experts, settings.dp))}."
        )


def _check_tensor_split(key: str, size: int, layers: list[Architecture]) -> None:
    kind = "num_attention_heads" if layers[0].multi_latent_attention else "num_query_groups"
    heads = {getattr(layer, kind) for layer in layers if layer.num_attention_heads}
    widths = {layer.moe_ffn_hidden_size or layer.ffn_hidden_size for layer in layers}
    widths = (widths | {layers[0].moe_shared_expert_intermediate_size or 0}) - {0}
    if (common := math.gcd(*heads, *widths)) % size:
        raise UserError(
            f"parallelism.{key}={size} must divide the model's {_all(heads)} key-value heads and "
            f"its MLP's width of {_all(widths)}. Try {_divisors(common)}."
        )


def _all(sizes: set[int]) -> str:
    return " and ".join(map(str, sorted(sizes)))


def _divisors(number: int) -> str:
    return " or ".join(str(divisor) for divisor in range(1, number + 1) if number % divisor == 0)
