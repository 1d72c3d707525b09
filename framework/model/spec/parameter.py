"""The description of one parameter: its shape, how it is split, and how it learns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

ROWS = 0
COLUMNS = 1
NF4_BLOCK = 64
"""So many weights of a row share a scale in fp32, and take 4 bits each."""
NF4_BLOCK_BYTES = 36


@dataclass(frozen=True)
class ParameterSpec:
    """The full shape of one parameter, how tensor parallelism shards it, and how it is trained."""

    shape: tuple[int, ...]
    split: int | None = None
    """The axis that tensor parallelism shards. With `None`, the parameter is replicated."""
    partial: bool = False
    """Whether each replica has a partial gradient, of its rank's heads or channels, so that they must be summed."""
    projections: Mapping[str, int] = field(default_factory=dict)
    """The number of rows of each projection that is fused into it, by Hugging Face's name, such as `q_proj`."""
    groups: int = 1
    """The number of groups in which the projections' rows are interleaved: the query groups, for a fused QKV."""
    learns: Literal["backprop", "locally", "balancing"] | None = "backprop"
    """By the optimizer, by LU-LoRA's local rule, or as a router's bias does, from the loads of its experts."""
    frozen: bool = False
    """Whether `optimizer.groups` freezes it. It is held and saved as one that learns, but needs no gradient."""
    lr_ratio: float = 1.0
    lora_matrix: Literal["A", "B"] | None = None
    lora_alpha: float = 0.0
    """Divided by the rank, it multiplies the product of an adapter's two matrices."""
    quantized: bool = False
    """Whether it is held in NF4."""
    is_buffer: bool = False
    """Whether it is a buffer in `transformers`, such as a router's bias. It is `frozen` too."""
    stays_fp32: bool = False
    """Whether `transformers` keeps it in fp32 in a model of 16 bits."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def has_gradient(self) -> bool:
        return self.learns == "backprop" and not self.frozen

    @property
    def is_weight(self) -> bool:
        """False for a buffer or a router's bias. Those count in no norm."""
        return not self.is_buffer and self.learns != "balancing"

    @property
    def is_always_fp32(self) -> bool:
        return self.stays_fp32 or not self.is_weight

    def local_features(self, tp: int) -> float:
        """For a matrix, the number of input and output features on one tensor-parallel rank."""
        return sum(size / tp if axis == self.split else size for axis, size in enumerate(self.shape))

    def exported_dtype(self, param_dtype: str) -> str:
        """The dtype in which the model computes with it, and so hands it out."""
        return "float32" if self.is_always_fp32 else param_dtype
