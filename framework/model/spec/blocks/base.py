"""What every kind of block says about itself, without torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from framework.model.spec.architecture import Architecture
from framework.model.spec.parameter import ROWS, ParameterSpec

Parameters = Iterator[tuple[str, ParameterSpec]]


class Slot(NamedTuple):
    """A place for a block in a layer: the names of its module, and of the norms before and after it, if any."""

    name: str
    pre_norm: str
    post_norm: str


ATTENTION_SLOT = Slot("self_attention", "input_layernorm", "post_self_attn_layernorm")
MLP_SLOT = Slot("mlp", "pre_mlp_layernorm", "post_mlp_layernorm")
SLOTS = ATTENTION_SLOT, MLP_SLOT


class Heads(NamedTuple):
    """A rank's numbers of query heads and of key-value heads in one layer, and their size."""

    queries: int
    groups: int
    size: int
    rotary_size: int


class KernelInputs(NamedTuple):
    """What a block gives the fast kernels on one rank, so that they can be checked on that. Shapes are of one token."""

    heads: Heads | None = None
    norms: Sequence[tuple[tuple[int, ...], float]] = ()
    """The shape and the epsilon of each norm within the block."""
    swiglus: Sequence[tuple[tuple[int, ...], bool]] = ()
    """The shape of each input of SwiGLU, and whether a bias has been added to it."""


@dataclass(frozen=True)
class BlockSpec(ABC):
    """One block of a layer, such as its attention: its parameters, its costs, and how it can be split.

    Costs are for one token. The defaults are those of a block that treats each token by itself.
    """

    layer: Architecture
    """The architecture with the sizes of the block's layer."""

    slot: ClassVar[Slot]
    hf_names: ClassVar[Mapping[str, str]] = {}
    """What Hugging Face calls each of its linear layers."""

    @staticmethod
    @abstractmethod
    def is_in(layer: Architecture) -> bool:
        """Whether a layer with these sizes has such a block."""

    @abstractmethod
    def parameters(self) -> Parameters:
        """Yields its parameters, by their names within the block."""

    @abstractmethod
    def saved_activations(self, tp: int) -> float:
        """The elements that a tensor-parallel rank saves for the backward pass, apart from the block's input."""

    @abstractmethod
    def tp_sizes(self) -> list[tuple[str, int]]:
        """The sizes that `tp` must divide, each with its name in an error message."""

    def mixing_flops(self, sample_tokens: float) -> float:
        """The forward FLOPs that are not in its linear layers, in a sample of this length."""
        return 0.0

    def temporary_activations(self, tp: int) -> float:
        """The elements in fp32 that last only while it runs, apart from those of its linear layers."""
        return 0.0

    def kernel_inputs(self, tp: int) -> KernelInputs:
        return KernelInputs()

    def uses(self, parameter: str) -> float:
        """How often a token passes through a matrix with the shape of this parameter."""
        return 1

    @property
    def needs_whole_samples(self) -> bool:
        """Whether it does, as one that carries a state along each sample. That rules out `cp` and shared prefixes."""
        return False

    @property
    def cp_heads(self) -> int | None:
        """The heads that context parallelism divides among the ranks, if it has any."""
        return None

    def cp_exchange(self, tp: int, cp: int) -> tuple[int, int]:
        """The elements that context parallelism exchanges on a tensor-parallel rank: before mixing, and after."""
        return 0, 0

    @property
    def experts_per_token(self) -> int:
        """The number of experts to which its router sends a token, or 0 if it has no router."""
        return 0

    @property
    def length_limits(self) -> tuple[int, ...]:
        """The lengths beyond which it treats all of a sample's tokens differently, the first ones too."""
        return ()

    def with_projections(self, module: str, spec: ParameterSpec) -> ParameterSpec:
        """Adds the Hugging Face projections that make up a parameter, if the block has a linear layer of this name."""
        if module not in self.hf_names:
            return spec
        return replace(spec, projections={self.hf_names[module]: spec.shape[0]})

    def _linear(self, module: str, shape: tuple[int, int], split: int | None, bias: bool = False) -> Parameters:
        is_replicated = split is None
        yield f"{module}.weight", self.with_projections(module, ParameterSpec(shape, split, is_replicated))
        if bias:
            bias_split = ROWS if split == ROWS else None
            yield f"{module}.bias", self.with_projections(module, ParameterSpec(shape[:1], bias_split, is_replicated))


def norm_parameters(layer: Architecture, module: str, width: int, partial: bool = False) -> Parameters:
    yield f"{module}.weight", ParameterSpec((width,), partial=partial)
    if layer.normalization == "LayerNorm":
        yield f"{module}.bias", ParameterSpec((width,), partial=partial)


def prefixed(prefix: str, parameters: Iterable[tuple[str, ParameterSpec]]) -> Parameters:
    return ((f"{prefix}.{name}", spec) for name, spec in parameters)
