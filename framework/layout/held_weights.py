"""The bytes of each weight that a rank holds, for the estimates of memory and traffic."""

from collections.abc import Sequence
from typing import NamedTuple

from framework.config.settings import ParallelismSettings, PrecisionSettings
from framework.layout.grid import COPIES, EP, SHARDS
from framework.layout.placement import Placement
from framework.layout.weight_storage import WeightKind, weight_storage
from framework.model.spec.architecture import EMBEDDING, HEAD, layer_of
from framework.model.spec.blocks.experts import ROUTER, expert_of
from framework.model.spec.parameter import NF4_BLOCK, NF4_BLOCK_BYTES
from framework.model.spec.parameter_index import ParameterIndex
from framework.model.spec.peft import TOKEN_ROWS, adapters_of


class HeldWeight(NamedTuple):
    """One kind of weight on one rank. The sizes in bytes are those of an element."""

    unit: int | str
    """The number of a layer that has this weight, or the name of a weight outside the layers."""
    units: int
    """The number of the rank's layers that are like that one."""
    unit_elements: float
    """The elements that the rank has in one unit, over all its experts, before ZeRO shards them."""
    of_expert: bool
    is_multiplied: bool
    """Whether it is the matrix of a linear layer."""
    learns: bool
    shards: int
    copies: int
    stored_bytes: float
    """The size of the whole weight, with which the model computes."""
    copy_bytes: float
    """The size of the copies that matmuls read in its place."""
    dequantized_bytes: int
    """The size of the copy that each pass makes of a quantized weight."""
    reduced_bytes: int
    """The size of its gradient when it is reduced, with the default `precision.lower_precision_safe_modules`."""
    gathers: int
    """How often a microbatch gathers it. Unless that is 0, the whole weight is freed after each use."""
    frees_gradient: bool

    @property
    def elements(self) -> float:
        return self.units * self.unit_elements


def held_weights(
    placement: Placement, stages: Sequence[int], parallelism: ParallelismSettings, precision: PrecisionSettings
) -> list[HeldWeight]:
    """Lists the weights that one rank holds for these of its stages."""
    index = placement.param_index
    block = placement.block_of(stages[0])
    meshes = {of_expert: block.weight_mesh(of_expert).shape for of_expert in (False, True)}
    vocabulary_uses = [EMBEDDING] if 0 in stages else []
    if placement.topology.stages - 1 in stages:
        vocabulary_uses.append(index.head)

    weights = []
    for name, spec, layers, experts in placement.kinds_held(stages):
        layer = layer_of(name)
        in_layer = layer is not None or ".transformer_layer." in name  # The second is of multi-token prediction.
        of_expert = expert_of(name) is not None
        mesh = meshes[of_expert]
        kind = _kind(index, name)
        storage = weight_storage(name, spec, kind, in_layer, parallelism.zero_stage, mesh[SHARDS])
        stored = precision.product_bytes if storage.in_compute_dtype else precision.param_bytes
        is_multiplied = kind is WeightKind.LINEAR
        is_cast = is_multiplied or name == index.head  # For its matmuls, and for the reduction of its gradient.
        copy: float = 0
        if is_multiplied and precision.fp8 and not of_expert:  # by rows and by columns, each with an fp32 scale
            copy = 2 + sum(4 / size for size in spec.shape)
        elif spec.lora_matrix and in_layer and not of_expert:
            copy = precision.product_bytes * _stacked_copies(index, name)
        elif (is_cast or (spec.lora_matrix and of_expert)) and stored != precision.product_bytes:
            copy = precision.product_bytes
        is_reduced_cast = is_cast or kind is WeightKind.FULL_PRECISION_LINEAR or spec.lora_matrix
        passes = 2 if in_layer else vocabulary_uses.count(name)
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
                dequantized_bytes=precision.product_bytes if spec.quantized else 0,
                reduced_bytes=precision.product_bytes if is_reduced_cast else precision.param_bytes,
                gathers=passes if storage.frees_weights else 0,
                frees_gradient=storage.frees_gradients,
            )
        )
    return weights


def _kind(index: ParameterIndex, name: str) -> WeightKind:
    if name in (EMBEDDING, HEAD):
        return WeightKind.VOCABULARY
    spec = index[name]
    if len(spec.shape) != 2 or spec.lora_matrix or name.endswith(TOKEN_ROWS) or name.startswith("embedding."):
        return WeightKind.OTHER
    if index.architecture.transformers:
        return WeightKind.LINEAR if spec.projections else WeightKind.OTHER
    return WeightKind.FULL_PRECISION_LINEAR if ROUTER in name else WeightKind.LINEAR


def _stacked_copies(index: ParameterIndex, name: str) -> int:
    """Counts the copies of an adapter's matrix. The B matrices of a fused weight are also stacked, block by block."""
    adapters = adapters_of(index, f"{name.rpartition('.')[0]}.weight")
    is_stacked = index[name].lora_matrix == "B" and adapters[0].projection is not None
    return 1 + len(adapters) if is_stacked else 1
