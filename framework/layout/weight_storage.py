"""The rule for how ZeRO stores, gathers and reduces a weight. The ranks and the forecasts both follow it."""

import enum
from typing import NamedTuple

from framework.model.spec.parameter import ParameterSpec
from framework.model.spec.peft import TOKEN_ROWS


class WeightKind(enum.Enum):
    """How the model computes with a weight. A rank can tell from its module, and a forecast from its name."""

    LINEAR = enum.auto()
    """The matrix of one of our linear layers. Matmuls only read a copy in the compute dtype."""
    FULL_PRECISION_LINEAR = enum.auto()
    """The matrix of one of our linear layers that computes in the weight's own dtype, such as a router."""
    LINEAR_SUBCLASS = enum.auto()
    """The matrix of a user's subclass of those. It may also get a gradient through autograd, which is not deferred."""
    VOCABULARY = enum.auto()
    """A weight of the word embedding or the head."""
    OTHER = enum.auto()


class WeightStorage(NamedTuple):
    in_compute_dtype: bool
    """Whether the whole weight is stored in the compute dtype, so that matmuls need no copy of it."""
    frees_weights: bool
    """Whether the whole weight is gathered for each pass, and freed after it."""
    frees_gradients: bool
    """Whether the whole gradient is reduced for each microbatch, and freed after it."""


def weight_storage(
    name: str, spec: ParameterSpec, kind: WeightKind, in_layer: bool, zero_stage: int, shards: int
) -> WeightStorage:
    """Decides how a weight is stored. Norms, biases and adapters are small, so every stage treats them as stage 1."""
    if shards == 1:
        zero_stage = 0
    is_matrix = len(spec.shape) > 1 and not spec.lora_matrix and not name.endswith(TOKEN_ROWS)
    has_queued_gradient = spec.learns is not None and kind in (WeightKind.LINEAR, WeightKind.FULL_PRECISION_LINEAR)
    if spec.learns:  # From stage 1 on, the master weights are separate shards.
        in_compute_dtype = kind is WeightKind.LINEAR and zero_stage > 0
    else:
        in_compute_dtype = kind in (WeightKind.LINEAR, WeightKind.LINEAR_SUBCLASS) and not spec.quantized
    return WeightStorage(
        in_compute_dtype,
        frees_weights=zero_stage == 3 and is_matrix and (in_layer or kind is WeightKind.VOCABULARY),
        frees_gradients=zero_stage >= 2 and has_queued_gradient and in_layer,
    )
