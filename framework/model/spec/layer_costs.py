"""What a layer costs for each token, from what its blocks say of themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from framework.model.spec.blocks import BlockSpec
from framework.model.spec.blocks.base import SLOTS
from framework.model.spec.blocks.experts import expert_of
from framework.model.spec.parameter import ParameterSpec


class _Parameter(NamedTuple):
    name: str
    spec: ParameterSpec
    uses: float
    is_in_block: bool
    """False for a norm, an adapter, or a parameter of a user's module."""


@dataclass(frozen=True)
class LayerCosts:
    """The FLOPs and activations of a layer, or of all the layers of multi-token prediction together."""

    blocks: Sequence[BlockSpec]
    parameters: Sequence[_Parameter]
    has_backward: bool

    @classmethod
    def of(
        cls, blocks: Mapping[str, BlockSpec], specs: Mapping[str, ParameterSpec], has_backward: bool
    ) -> "LayerCosts":
        """`blocks` are by their global names. One that a user's `layer_spec` has replaced is left out."""
        present = []
        in_blocks: set[str] = set()
        for path, block in blocks.items():
            names = {f"{path}.{name}" for name, _ in block.parameters() if not expert_of(f"{path}.{name}")}
            if names <= specs.keys():
                present.append(block)
                in_blocks |= names

        def uses(name: str) -> float:
            around = (block.uses(name.removeprefix(f"{path}.")) for path, block in blocks.items())
            return max(around, default=1)

        parameters = [_Parameter(name, spec, uses(name), name in in_blocks) for name, spec in specs.items()]
        return cls(present, parameters, has_backward)

    def flops(self, sample_tokens: float) -> tuple[float, float, float]:
        """The FLOPs in a sample of this length: forward, input gradient and weight gradient."""
        matrices = [each for each in self.parameters if len(each.spec.shape) > 1]
        matmuls = sum(2.0 * each.uses * each.spec.size for each in matrices)
        weight_gradient = sum(2.0 * each.uses * each.spec.size for each in matrices if each.spec.has_gradient)
        mixing = sum(block.mixing_flops(sample_tokens) for block in self.blocks)
        input_gradient = matmuls + 2 * mixing if self.has_backward else 0.0
        return matmuls + mixing, input_gradient, weight_gradient

    def saved_activations(self, tp: int) -> float:
        """The elements that one rank saves for the backward pass, apart from the residual stream."""
        in_blocks = sum(block.saved_activations(tp) for block in self.blocks)
        return in_blocks + sum(_saved_outside_blocks(each, tp) for each in self.parameters if not each.is_in_block)

    def largest_matmul(self, tp: int) -> float:
        """The most input and output elements that one of its matmuls has on one rank."""
        return max(each.uses * each.spec.local_features(tp) for each in self.parameters)

    def deferred_activations(self, tp: int) -> float:
        """The elements that its deferred weight gradients hold: inputs and output gradients."""
        return sum(
            each.uses * each.spec.local_features(tp)
            for each in self.parameters
            if each.spec.has_gradient and each.name.endswith(".weight") and len(each.spec.shape) == 2
        )


def _saved_outside_blocks(parameter: _Parameter, tp: int) -> float:
    """A norm after a block saves its input. A matrix is taken to save its sharded side, or else its narrow side."""
    name, spec, uses, _ = parameter
    if any(name.endswith(f"{slot.post_norm}.weight") for slot in SLOTS):
        return spec.size
    if len(spec.shape) != 2:
        return 0
    if spec.split is not None and name.endswith(".weight"):
        return uses * spec.shape[spec.split] / tp
    return min(spec.shape)
