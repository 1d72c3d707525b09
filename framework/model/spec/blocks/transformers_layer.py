"""A whole decoder layer of `transformers`, as one block."""

from framework.model.spec.architecture import Architecture
from framework.model.spec.blocks.attention import mean_keys
from framework.model.spec.blocks.base import BlockSpec, Parameters, Slot
from framework.model.spec.transformers_model import TransformersLayer, TransformersModel


class TransformersLayerSpec(BlockSpec):
    """It has its own norms and residual connections. What it says of itself was measured."""

    slot = Slot("module", "", "")

    @staticmethod
    def is_in(layer: Architecture) -> bool:
        return layer.transformers is not None

    @property
    def model(self) -> TransformersModel:
        assert self.layer.transformers is not None
        return self.layer.transformers

    @property
    def measured(self) -> TransformersLayer:
        (own,) = self.model.layers
        return own

    def parameters(self) -> Parameters:
        yield from self.measured.parameters.items()

    def saved_activations(self, tp: int) -> float:
        return self.measured.saved_activations

    def mixing_flops(self, sample_tokens: float) -> float:
        return 2 * self.measured.attention_width * mean_keys(sample_tokens, self.measured.window)

    def uses(self, parameter: str) -> float:
        """`transformers` stacks the matrices of a layer's experts."""
        spec = self.measured.parameters.get(parameter)
        is_stacked = spec and len(spec.shape) == 3 and "expert" in parameter and self.model.experts_per_token
        return self.model.experts_per_token / spec.shape[0] if spec and is_stacked else 1

    def tp_sizes(self) -> list[tuple[str, int]]:
        return []

    @property
    def needs_whole_samples(self) -> bool:
        return not self.measured.is_packed

    @property
    def length_limits(self) -> tuple[int, ...]:
        return self.model.length_limits
