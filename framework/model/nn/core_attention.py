"""Causal attention over packed samples, with rotary positions that restart at each sample."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from framework.model.nn.microbatch import Microbatch
from framework.model.nn.rotary import Rope, rope_of
from framework.model.ops.attention import AttentionOptions, SampleBounds
from framework.model.ops.cached_attention import LayerCache
from framework.model.ops.kernels import Runtime, RuntimeModule
from framework.model.ops.padding import pad_rows
from framework.model.ops.randomness import seed_default
from framework.model.ops.rotation import Angles


@dataclass(frozen=True)
class PackedSeqParams:
    """The description of a packed microbatch that Megatron passes to each layer and its core attention."""

    microbatch: Microbatch
    bounds: SampleBounds
    """The boundaries of the samples, including the padding sample of sequence parallelism."""
    angles: Mapping[Rope, Angles]
    """Those of this rank's rows, for each kind of RoPE in the chunk. The layers with a window may have their own."""

    # The only attribute that Megatron's attention reads.
    qkv_format = "thd"


class PackedAttention(RuntimeModule):
    """Core attention for packed samples. It attends within each, so its cost is not quadratic in the pack's length."""

    sharded_rows = ("sinks",)

    def __init__(
        self, config: Any, layer_number: int, pg_collection: Any, softmax_scale: float | None = None, **_: Any
    ) -> None:
        super().__init__()
        layer = config.architecture
        self.scale = softmax_scale
        self._dropout = config.attention_dropout
        self._window = layer.sliding_window
        self._tp = pg_collection.tp
        self._layer = layer_number
        skips_rope = config.no_rope_freq and config.no_rope_freq[layer_number - 1]
        self.rope = None if skips_rope else rope_of(layer)
        self.sinks = None
        if layer.attention_sinks:
            heads = layer.num_attention_heads // self._tp.size()
            self.sinks = nn.Parameter(torch.empty(heads, dtype=config.params_dtype))

    def angles(self, packing: PackedSeqParams) -> Angles | None:
        return packing.angles.get(self.rope) if self.rope else None

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, *, packed_seq_params: PackedSeqParams, **_: Any
    ) -> Tensor:
        """Applies RoPE and attends. All tensors are tokens x heads x head size."""
        if angles := self.angles(packed_seq_params):
            query = self.runtime.kernels.rotation(query, angles)
            key = self.runtime.kernels.rotation(key, angles)
        # As a view, the values would keep the queries and keys from before their rotation.
        return self.attend_rotated(packed_seq_params, query, key, value.contiguous())

    def attend_rotated(self, packing: PackedSeqParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        microbatch = packing.microbatch
        if microbatch.cp.size == 1:
            return self.attend(packing, query, key, value)
        queries, keys, values = (x[: microbatch.own_tokens].to(self.runtime.dtype) for x in (query, key, value))
        attend = functools.partial(self.attend, packing)
        return pad_rows(microbatch.cp.attend(attend, queries, keys, values, microbatch.tokens), len(query))

    def attend(self, packing: PackedSeqParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attends over all the microbatch's tokens."""
        microbatch = packing.microbatch
        sinks = None if self.sinks is None else self.sinks[microbatch.cp.own(len(self.sinks))]
        options = AttentionOptions(self.scale, self._dropout if self.training else 0.0, self._window, sinks)
        if options.dropout:
            head_shard = self._tp.rank() * microbatch.cp.size + microbatch.cp.rank
            seed_default(query.device, *microbatch.seed, "attention", self._layer, head_shard)
        return attend(self.runtime, packing, self, query, key, value, options)


def attend(
    runtime: Runtime,
    packing: PackedSeqParams,
    cache_key: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
) -> Tensor:
    """Calls the attention kernel or, in generation, the one with a cache, which it keeps under `cache_key`."""
    microbatch = packing.microbatch
    # A custom norm may have upcast the queries and keys, and autocast does not reach the flash kernel.
    query, key, value = (tensor.to(runtime.dtype) for tensor in (query, key, value))
    if (kv_cache := microbatch.kv_cache) is None:
        return runtime.kernels.attention(query, key, value, packing.bounds, options)
    queries, keys, values = (x[: microbatch.tokens] for x in (query, key, value))
    state = kv_cache.state_of(cache_key, LayerCache)
    output = runtime.kernels.cached_attention(queries, keys, values, state, kv_cache.bounds, options)
    return pad_rows(output, len(query))
