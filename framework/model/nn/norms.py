"""The norms of a layer. Megatron's own need TransformerEngine, or refuse sequence parallelism."""

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from framework.model.ops.kernels import RuntimeModule
from framework.model.ops.recomputation import recomputable


class Norm(RuntimeModule):
    feeds_product = False
    """Whether only a matrix product reads its output, which is then written in that product's dtype at once."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)
        self._zero_centered = config.layernorm_zero_centered_gamma

    def forward(self, inputs: Tensor) -> Tensor:
        return recomputable(self._in_any_dtype, inputs, *self.parameters())

    def _in_any_dtype(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Under autocast, queries and keys come in another dtype than the weight's."""
        gain = weight + 1 if self._zero_centered else weight
        return self._normalise(inputs, gain, bias, self.runtime.dtype if self.feeds_product else inputs.dtype)

    def _normalise(self, inputs: Tensor, gain: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError


class RMSNorm(Norm, nn.RMSNorm):
    eps: float

    def _normalise(self, inputs: Tensor, gain: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        return self.runtime.kernels.rms_norm(inputs, gain, self.eps, dtype)


class LayerNorm(Norm, nn.LayerNorm):
    def _normalise(self, inputs: Tensor, gain: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        return F.layer_norm(inputs.to(gain.dtype), self.normalized_shape, gain, bias, self.eps).to(dtype)


class L2Norm(nn.RMSNorm):
    """Megatron's name for an RMSNorm without a gain."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps=eps, elementwise_affine=False)


NORMS: dict[str, type[Norm]] = {"RMSNorm": RMSNorm, "LayerNorm": LayerNorm}
