"""The shapes and dtypes with which one rank calls each operation, and random tensors of them.

A fused function runs compiled only for those that the check has tried, so one that is missing here costs speed.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from framework.model.spec.architecture import Architecture
from framework.model.spec.blocks.experts import EXPERTS, ROUTER
from framework.model.spec.parameter_index import ParameterIndex
from framework.model.spec.tensor_shard import TensorShard, shard_range


class Heads(NamedTuple):
    """A rank's numbers of query heads and of key-value heads in one layer, and their size."""

    queries: int
    groups: int
    size: int
    rotary_size: int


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
    def _layers(self) -> list[Architecture]:
        if self.model.transformers:  # The model's heads are those of its first layer with our attention.
            return [self.model] if any(layer.is_packed for layer in self.model.transformers.layers) else []
        return [self.model.of_layer(index) for index in range(self.model.num_layers)]

    @property
    def heads(self) -> list[Heads]:
        counts = []
        for layer in self._layers:
            groups = layer.num_attention_heads if layer.multi_latent_attention else layer.num_query_groups
            if layer.num_attention_heads:
                queries = max(1, layer.num_attention_heads // self.tp)
                counts.append(Heads(queries, max(1, groups // self.tp), layer.head_size, layer.rotary_size))
        return sorted(set(counts))

    @property
    def splits_qkv(self) -> bool:
        """Whether its attention can take `split_qkv`."""
        model = self.model
        has_other_norms = model.qk_layernorm and (model.normalization != "RMSNorm" or model.qk_layernorm_across_heads)
        is_unusual = has_other_norms or any(map(model.other_fields.get, ("qk_l2_norm", "attention_output_gate")))
        return bool(model.rotary_size) and not (is_unusual or model.multi_latent_attention)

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
        if linear := model.linear_attention:
            cases.append(NormCase((linear.num_value_heads // self.tp, linear.value_head_dim), dtype, dtype, eps))
        if model.multi_latent_attention:
            ranks = filter(None, [model.q_lora_rank, model.kv_lora_rank])
            cases += [NormCase((rank,), dtype, dtype, model.latent_layernorm_epsilon or eps) for rank in ranks]
        elif model.qk_layernorm and (not self.splits_qkv or model.other_fields.get("no_rope_freq")):
            for count in (count for heads in self.heads for count in (heads.queries, heads.groups)):
                shape = (count * model.head_size,) if model.qk_layernorm_across_heads else (count, model.head_size)
                cases.append(NormCase((1, *shape), dtype, dtype, eps))
        return list(dict.fromkeys(cases))

    @property
    def swiglus(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape of one token's input, and its dtype."""
        with_bias = self.param_dtype if self.model.add_mlp_bias else self.dtype
        cases: list[tuple[tuple[int, ...], torch.dtype]] = []
        for layer in self._layers if self.model.has_swiglu and not self.model.transformers else ():
            if layer.num_moe_experts:
                cases.append(((2 * self.mlp_width,), self.dtype))
                if width := layer.moe_shared_expert_intermediate_size:
                    cases.append(((2 * width // self.tp,), with_bias))
            elif layer.ffn_hidden_size:
                cases.append(((1, 2 * layer.ffn_hidden_size // self.tp), with_bias))
        return list(dict.fromkeys(cases))

    @property
    def linears(self) -> list[tuple[int, ...]]:
        """The shapes of the weights of the layers' linears, other than routers, gates and routed experts."""
        index = self.param_index
        specs = [index[name] for name in index if ".layers." in name and EXPERTS not in name and ROUTER not in name]
        matrices = [spec for spec in specs if len(spec.shape) == 2 and spec.shape[0] > 1 and not spec.lora_matrix]
        return sorted({TensorShard.of(spec, self.tp_rank, self.tp).shape for spec in matrices})
