"""How a rank stores and reduces each of its weights, for the estimates of memory and traffic."""

from collections.abc import Sequence
from typing import NamedTuple

from framework.config.settings import ParallelismSettings, PrecisionSettings
from framework.layout.grid import COPIES, EP, SHARDS
from framework.layout.placement import Placement
from framework.model.spec.architecture import EMBEDDING, HEAD, layer_of
from framework.model.spec.parameter_index import NF4_BLOCK, NF4_BLOCK_BYTES, ROUTER, ParameterIndex, expert_of
from framework.model.spec.peft import TOKEN_ROWS, adapters_of


class HeldWeight(NamedTuple):
    """One kind of weight on one rank. The sizes in bytes are those of an element."""

    unit: int | str
    """A layer that has it, or the name of a weight outside the layers."""
    units: int
    """The number of the rank's layers that are like that one."""
    unit_elements: float
    """Those of the rank's tensor-parallel shard in one unit, of all its experts there, before ZeRO shards them."""
    of_expert: bool
    is_multiplied: bool
    """Whether it is the matrix of a linear layer."""
    learns: bool
    shards: int
    copies: int
    stored_bytes: float
    """Of the whole weight, with which the model computes."""
    copy_bytes: float
    """Of the copies that matmuls take in its place."""
    dequantized_bytes: int
    """Of the copy that each pass makes of a quantized weight."""
    reduced_bytes: int
    """Of its gradient on the way to other ranks, with the default `precision.lower_precision_safe_modules`."""
    gathers: int
    """How often a microbatch gathers it. Unless that is 0, the whole weight is freed after each use."""
    frees_gradient: bool

    @property
    def elements(self) -> float:
        return self.units * self.unit_elements


def held_weights(
    placement: Placement, stages: Sequence[int], parallelism: ParallelismSettings, precision: PrecisionSettings
) -> list[HeldWeight]:
    """Lists the weights that one rank has for these of its stages, as `distributed/data_parallel.py` allocates them."""
    block, weights = placement.grid.blocks[placement.topology.stage_ranks[stages[0]]], []
    has_embedding, has_head = 0 in stages, placement.topology.stages - 1 in stages
    meshes = {of_expert: block.weight_mesh(of_expert).shape for of_expert in (False, True)}
    for name, spec, layers, experts in placement.kinds_held(stages):
        mesh = meshes[of_expert := expert_of(name) is not None]
        zero_stage, layer = parallelism.zero_stage * (mesh[SHARDS] > 1), layer_of(name)
        is_matrix = len(spec.shape) == 2 and not spec.lora_matrix and not name.endswith(TOKEN_ROWS)
        is_head = name == placement.param_index.head
        is_linear = is_matrix and not name.startswith("embedding.") and name != HEAD
        is_multiplied, in_unit = is_linear and ROUTER not in name, layer is not None or ".transformer_layer." in name
        uses = 2 if in_unit else (name == EMBEDDING and has_embedding) + (is_head and has_head)
        is_cast = is_multiplied and (zero_stage or not spec.learns)
        stored = precision.product_bytes if is_cast else precision.param_bytes
        copy: float = 0
        if is_multiplied and precision.fp8 and not of_expert:  # by rows and by columns, each with an fp32 scale
            copy = 2 + sum(4 / size for size in spec.shape)
        elif spec.lora_matrix and in_unit and not of_expert:
            copy = precision.product_bytes * _stacked_copies(placement.param_index, name)
        elif (is_multiplied or is_head or (spec.lora_matrix and of_expert)) and stored != precision.product_bytes:
            copy = precision.product_bytes
        is_reduced_cast = is_linear or is_head or spec.lora_matrix
        weights.append(
            HeldWeight(
                unit=name if layer is None else layer,
                units=layers,
                unit_elements=spec.size * experts / mesh[EP] / (1 if spec.split is None else block.tp),
                of_expert=of_expert,
                is_multiplied=is_multiplied,
                learns=bool(spec.learns),
                shards=mesh[SHARDS],
                copies=mesh[COPIES],
                stored_bytes=NF4_BLOCK_BYTES / NF4_BLOCK if spec.quantized else stored,
                copy_bytes=0 if spec.quantized else copy,
                dequantized_bytes=precision.product_bytes * spec.quantized,
                reduced_bytes=precision.product_bytes if is_reduced_cast else precision.param_bytes,
                gathers=uses * (zero_stage == 3 and is_matrix),
                frees_gradient=zero_stage >= 2 and is_linear and in_unit,
            )
        )
    return weights


def _stacked_copies(param_index: ParameterIndex, name: str) -> int:
    """An adapter's matrix is copied once. The B's of a fused weight also make a matrix with a block column for each."""
    adapters = adapters_of(param_index, f"{name.rpartition('.')[0]}.weight")
    is_block = param_index[name].lora_matrix == "B" and adapters[0].projection is not None
    return 1 + len(adapters) if is_block else 1
