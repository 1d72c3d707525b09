"""The shapes and dtypes with which one rank calls each operation, and random tensors of them.

A fused function runs compiled only for those that the check has tried, so one that is missing here costs speed.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from framework.model.spec.architecture import Architecture
from framework.model.spec.blocks import all_blocks
from framework.model.spec.blocks.attention import AttentionSpec, splits_qkv
from framework.model.spec.blocks.base import Heads, KernelInputs
from framework.model.spec.blocks.experts import EXPERTS, ROUTER
from framework.model.spec.parameter_index import ParameterIndex
from framework.model.spec.tensor_shard import TensorShard, shard_range


class NormCase(NamedTuple):
    shape: tuple[int, ...]
    """The shape of one token's input."""
    input_dtype: torch.dtype
    output_dtype: torch.dtype
    eps: float


@dataclass(frozen=True)
class TrialInputs:
    """Describes one rank's calls. The lists have no duplicates, and are empty for what the model does not use."""

    param_index: ParameterIndex
    tp: int
    tp_rank: int
    tokens: int
    dtype: torch.dtype
    param_dtype: torch.dtype
    device: torch.device

    @functools.cached_property
    def generator(self) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device).to(dtype or self.dtype)

    def gain(self, size: int) -> Tensor:
        return self.normal(size, dtype=torch.float32 if self.model.layernorm_zero_centered_gamma else self.param_dtype)

    @property
    def model(self) -> Architecture:
        return self.param_index.architecture

    @property
    def mlp_width(self) -> int:
        return (self.model.moe_ffn_hidden_size or self.model.ffn_hidden_size) // self.tp

    @property
    def vocab_shard(self) -> int:
        return len(range(*shard_range(self.model.vocab_size, self.tp_rank, self.tp)))

    @functools.cached_property
    def _of_blocks(self) -> list[KernelInputs]:
        model = self.model
        if model.transformers and any(layer.is_packed for layer in model.transformers.layers):
            return [KernelInputs(AttentionSpec(model).heads(self.tp))]  # those of its first layer with our attention
        return [block.kernel_inputs(self.tp) for block in all_blocks(model)]

    @property
    def heads(self) -> list[Heads]:
        return sorted({block.heads for block in self._of_blocks if block.heads})

    @property
    def splits_qkv(self) -> bool:
        return splits_qkv(self.model)

    @property
    def gains_learn(self) -> list[bool]:
        """Whether norms' gains are frozen, trained, or some of each."""
        return sorted({spec.has_gradient for name, spec in self.param_index.items() if name.endswith("norm.weight")})

    @property
    def norms(self) -> list[NormCase]:
        model = self.model
        dtype = self.dtype
        eps = self.model.layernorm_epsilon
        if model.normalization != "RMSNorm" or model.transformers:
            return []
        hidden = 1, model.hidden_size
        cases = [NormCase(hidden, self.param_dtype, self.param_dtype, eps)]  # the final norm
        if model.norm_position != "post":
            cases.append(NormCase(hidden, self.param_dtype, dtype, eps))
        if model.norm_position != "pre":
            cases.append(NormCase(hidden, dtype, dtype, eps))
        cases += [NormCase(shape, dtype, dtype, own) for block in self._of_blocks for shape, own in block.norms]
        return list(dict.fromkeys(cases))

    @property
    def swiglus(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape of one token's input, and its dtype."""
        cases = [case for block in self._of_blocks for case in block.swiglus]
        return list(dict.fromkeys((shape, self.param_dtype if has_bias else self.dtype) for shape, has_bias in cases))

    @property
    def linears(self) -> list[tuple[int, ...]]:
        """The shapes of the weights of the layers' linears, other than routers, gates and routed experts."""
        index = self.param_index
        specs = [index[name] for name in index if ".layers." in name and EXPERTS not in name and ROUTER not in name]
        matrices = [spec for spec in specs if len(spec.shape) == 2 and spec.shape[0] > 1 and not spec.lora_matrix]
        return sorted({TensorShard.of(spec, self.tp_rank, self.tp).shape for spec in matrices})
