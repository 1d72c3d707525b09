"""The MLP, with the parameters and activations of Megatron's, which has no place for our SwiGLU kernel."""

from typing import Any

import torch.nn.functional as F
from megatron.core.transformer import ModuleSpec, build_module
from megatron.core.transformer.mlp import MLPSubmodules
from torch import Tensor
from torch.distributed import ProcessGroup

from framework.model.nn.block import Block
from framework.model.nn.linears import ColumnLinear, RowLinear
from framework.model.nn.transformer_config import LayerConfig
from framework.model.ops.recomputation import recomputable
from framework.model.spec.blocks import MLPSpec


def module_spec(block: MLPSpec) -> ModuleSpec:
    submodules = MLPSubmodules(linear_fc1=ColumnLinear, linear_fc2=RowLinear)
    return ModuleSpec(MLP, {"ffn_hidden_size": block.width}, submodules)


class MLP(Block, starts_with_matmul=True):
    """Two linear layers around an activation. As an expert it does not communicate, since its mixture does."""

    def __init__(
        self,
        config: LayerConfig,
        submodules: MLPSubmodules,
        tp_group: ProcessGroup,
        ffn_hidden_size: int,
        is_expert: bool = False,
    ) -> None:
        super().__init__()
        self.config = config
        is_plain = not config.glu_linear_offset and config.activation_func_clamp_value is None
        self._is_swiglu = is_plain and config.gated_linear_unit and config.activation_func is F.silu
        common = {
            "config": config,
            "init_method": config.init_method,
            "bias": config.add_bias_linear,
            "skip_bias_add": True,
            "is_expert": is_expert,
            "tp_group": tp_group,
        }
        fc1_width = 2 * ffn_hidden_size if config.gated_linear_unit else ffn_hidden_size
        self.linear_fc1 = build_module(submodules.linear_fc1, config.hidden_size, fc1_width, **common)
        self.linear_fc2 = build_module(
            submodules.linear_fc2, ffn_hidden_size, config.hidden_size, input_is_parallel=True, **common
        )

    def forward(self, hidden: Tensor, gates: Tensor | None = None, **_: Any) -> tuple[Tensor, Tensor | None]:
        inner, bias = self.linear_fc1(hidden)
        return self.linear_fc2(self.activation(inner if bias is None else inner + bias, gates))

    def activation(self, inner: Tensor, gates: Tensor | None = None) -> Tensor:
        """Applies the activation function. An expert multiplies each row by the router's gate."""
        config = self.config
        if self._is_swiglu:
            activated = recomputable(self.runtime.kernels.swiglu, inner)
        elif config.gated_linear_unit:
            gate, up = inner.chunk(2, dim=-1)
            if (limit := config.activation_func_clamp_value) is not None:
                gate = gate.clamp(max=limit)
                up = up.clamp(-limit, limit)
            activated = config.activation_func(gate) * (up + config.glu_linear_offset)
        else:
            activated = config.activation_func(inner)
        return activated if gates is None else (activated * gates[:, None]).to(activated.dtype)
