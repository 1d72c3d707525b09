"""The mixture of experts."""

from dataclasses import replace
from functools import cached_property

from framework.model.spec.architecture import Architecture
from framework.model.spec.blocks.base import MLP_SLOT, BlockSpec, KernelInputs, Parameters, prefixed
from framework.model.spec.blocks.mlp import MLPSpec
from framework.model.spec.parameter import ParameterSpec

_ROUTED = "experts.local_experts"
EXPERTS = f"{MLP_SLOT.name}.{_ROUTED}"
ROUTER = f"{MLP_SLOT.name}.router"
_ROUTING_TENSORS = 4
"""The tensors with an element for each expert that the router saves."""


class ExpertsSpec(BlockSpec):
    """A router, the MLPs among which it chooses, and maybe a shared MLP that every token passes."""

    slot = MLP_SLOT
    hf_names = {"shared_expert_gate": "shared_expert_gate"}

    @staticmethod
    def is_in(layer: Architecture) -> bool:
        return bool(layer.num_moe_experts) and not layer.moe_normalizes_branches

    @property
    def count(self) -> int:
        return self.layer.num_moe_experts or 0

    @cached_property
    def expert(self) -> MLPSpec:
        return MLPSpec(replace(self.layer, ffn_hidden_size=self.layer.moe_ffn_hidden_size or 0))

    @cached_property
    def shared(self) -> MLPSpec | None:
        width = self.layer.moe_shared_expert_intermediate_size
        return MLPSpec(replace(self.layer, ffn_hidden_size=width)) if width else None

    @property
    def has_shared_gate(self) -> bool:
        return bool(self.layer.other_fields.get("moe_shared_expert_gate"))

    @property
    def experts_per_token(self) -> int:
        return self.layer.moe_router_topk

    def parameters(self) -> Parameters:
        layer = self.layer
        yield from self._linear("router", (self.count, layer.hidden_size), None, layer.add_router_bias)
        if layer.other_fields.get("moe_router_enable_expert_bias"):
            yield "router.expert_bias", ParameterSpec((self.count,), partial=True, learns="balancing")
        # An expert adds its last bias ahead of the sum over the tensor-parallel ranks.
        expert = [(name, replace(spec, partial=spec.split is None)) for name, spec in self.expert.parameters()]
        for number in range(self.count):
            yield from prefixed(f"{_ROUTED}.{number}", expert)
        if self.shared:
            yield from prefixed("shared_experts", self.shared.parameters())
        if self.has_shared_gate:
            yield from self._linear("shared_expert_gate", (1, layer.hidden_size), None)

    def uses(self, parameter: str) -> int:
        return self.experts_per_token if parameter.startswith(_ROUTED) else 1

    def saved_activations(self, tp: int) -> float:
        hidden = self.layer.hidden_size
        router = 2 * (hidden + _ROUTING_TENSORS * self.count)  # in fp32
        # An expert saves its own input, and the activation's output with and without the router's gate.
        activation = (2 if self.layer.has_swiglu else 3) * self.expert.width
        expert = (self.expert.fc1_width + activation) / tp + hidden
        shared = self.shared.saved_activations(tp) if self.shared else 0
        shared += hidden if self.has_shared_gate else 0
        return router + self.experts_per_token * expert + shared

    def kernel_inputs(self, tp: int) -> KernelInputs:
        if not self.layer.has_swiglu:
            return KernelInputs()
        shared = [((self.shared.fc1_width // tp,), self.layer.add_mlp_bias)] if self.shared else []
        return KernelInputs(swiglus=[((self.expert.fc1_width // tp,), False), *shared])

    def tp_sizes(self) -> list[tuple[str, int]]:
        return self.expert.tp_sizes() + (self.shared.tp_sizes() if self.shared else [])


def expert_of(parameter: str) -> int | None:
    """The index of the routed expert that holds the parameter with this global name, if one does."""
    _, is_routed, rest = parameter.partition(f"{EXPERTS}.")
    return int(rest.partition(".")[0]) if is_routed else None
