"""The norms of a layer. Megatron's own need TransformerEngine, or refuse sequence parallelism."""

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from framework.model import kernels
from framework.model.recipes import with_recipe


class _Norm(nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)
        self._zero_centered = config.layernorm_zero_centered_gamma

    def forward(self, inputs: Tensor) -> Tensor:
        return with_recipe(self._in_any_dtype, inputs, *self.parameters())

    def _in_any_dtype(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Under autocast, queries and keys come in another dtype than the weight's."""
        gain = weight + 1 if self._zero_centered else weight
        return self._normalise(inputs.to(gain.dtype), gain, bias).to(inputs.dtype)

    def _normalise(self, inputs: Tensor, gain: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError


class RMSNorm(_Norm, nn.RMSNorm):
    def _normalise(self, inputs: Tensor, gain: Tensor, bias: Tensor | None) -> Tensor:
        if inputs.is_cpu and inputs.dtype == torch.float32:
            return kernels.RMSNorm.apply(inputs, gain, self.eps)
        return F.rms_norm(inputs, self.normalized_shape, gain, self.eps)


class LayerNorm(_Norm, nn.LayerNorm):
    def _normalise(self, inputs: Tensor, gain: Tensor, bias: Tensor | None) -> Tensor:
        return F.layer_norm(inputs, self.normalized_shape, gain, bias, self.eps)


class L2Norm(nn.RMSNorm):
    """Megatron's name for an RMSNorm without a gain."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps=eps, elementwise_affine=False)


NORMS: dict[str, type[_Norm]] = {"RMSNorm": RMSNorm, "LayerNorm": LayerNorm}
