"""The dense MLP."""

from dataclasses import replace

from framework.model.spec.architecture import Architecture
from framework.model.spec.blocks.base import MLP_SLOT, BlockSpec, KernelInputs, Parameters
from framework.model.spec.parameter import COLUMNS, ROWS, ParameterSpec


class MLPSpec(BlockSpec):
    """Two linear layers around an activation. In a gated MLP, the first holds both the gate and the up projection."""

    slot = MLP_SLOT
    hf_names = {"linear_fc1": "up_proj", "linear_fc2": "down_proj"}

    @staticmethod
    def is_in(layer: Architecture) -> bool:
        return layer.ffn_hidden_size > 0 and not layer.num_moe_experts

    @property
    def width(self) -> int:
        return self.layer.ffn_hidden_size

    @property
    def fc1_width(self) -> int:
        return 2 * self.width if self.layer.gated_linear_unit else self.width

    def parameters(self) -> Parameters:
        layer = self.layer
        yield from self._linear("linear_fc1", (self.fc1_width, layer.hidden_size), ROWS, layer.add_mlp_bias)
        yield from self._linear("linear_fc2", (layer.hidden_size, self.width), COLUMNS, layer.add_mlp_bias)

    def with_projections(self, module: str, spec: ParameterSpec) -> ParameterSpec:
        if module == "linear_fc1" and self.layer.gated_linear_unit:
            half = spec.shape[0] // 2
            return replace(spec, projections={"gate_proj": half, "up_proj": half})
        return super().with_projections(module, spec)

    def saved_activations(self, tp: int) -> float:
        activation = 0 if self.layer.has_swiglu else 2 * self.width  # SwiGLU's output is recomputed.
        return (self.fc1_width + activation) / tp

    def kernel_inputs(self, tp: int) -> KernelInputs:
        if not self.layer.has_swiglu:
            return KernelInputs()
        return KernelInputs(swiglus=[((1, self.fc1_width // tp), self.layer.add_mlp_bias)])

    def tp_sizes(self) -> list[tuple[str, int]]:
        return [("MLP width", self.width)]
