"""Gemma 4's mixture of experts, whose router and two branches each normalize the residual stream for themselves."""

from framework.model.spec.architecture import Architecture
from framework.model.spec.blocks.base import MLP_SLOT, Parameters, norm_parameters
from framework.model.spec.blocks.experts import ExpertsSpec
from framework.model.spec.parameter import ParameterSpec

INPUT_NORMS = "router_norm", "pre_routed_layernorm", "pre_shared_layernorm"
OUTPUT_NORMS = "post_routed_layernorm", "post_shared_layernorm"


class NormedExpertsSpec(ExpertsSpec):
    """It also learns a factor for each expert's output."""

    slot = MLP_SLOT._replace(pre_norm="")

    @staticmethod
    def is_in(layer: Architecture) -> bool:
        return bool(layer.num_moe_experts) and layer.moe_normalizes_branches

    def parameters(self) -> Parameters:
        yield "per_expert_scale", ParameterSpec((self.count,), partial=True)
        yield from super().parameters()
        for norm in INPUT_NORMS + OUTPUT_NORMS:  # The outputs are summed over the tensor-parallel ranks before theirs.
            yield from norm_parameters(self.layer, norm, self.layer.hidden_size, partial=norm in INPUT_NORMS)

    def saved_activations(self, tp: int) -> float:
        return super().saved_activations(tp) + len(OUTPUT_NORMS) * self.layer.hidden_size
