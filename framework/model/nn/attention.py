"""Causal attention over packed samples, with rotary positions that restart at each sample."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from framework.model.nn.microbatch import Microbatch
from framework.model.ops.attention import AttentionOptions, SampleBounds, attend_sample
from framework.model.ops.kernels import RuntimeModule
from framework.model.ops.randomness import seed_default
from framework.model.ops.rotation import Angles


@dataclass(frozen=True)
class Packing:
    """Megatron passes it on from the chunk to each layer and its core attention, as `packed_seq_params`."""

    microbatch: Microbatch
    bounds: SampleBounds
    """Of the microbatch's samples, and of the filler of sequence parallelism."""
    angles: Angles | None

    # What Megatron's attention reads of it.
    qkv_format = "thd"


class PackedAttention(RuntimeModule):
    """Attends within each sample, so the cost is not quadratic in the length of the pack."""

    def __init__(
        self, config: Any, layer_number: int, pg_collection: Any, softmax_scale: float | None = None, **_: Any
    ) -> None:
        super().__init__()
        self.scale, self._dropout = softmax_scale, config.attention_dropout
        self._layer, self._rotates = layer_number, not (config.no_rope_freq and config.no_rope_freq[layer_number - 1])
        self._purpose = "attention", layer_number, pg_collection.tp.rank()  # Each rank has other heads.

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, *, packed_seq_params: Packing, **_: Any
    ) -> Tensor:
        """All tensors are tokens x heads x head size."""
        packing, kv_cache, kernels = packed_seq_params, packed_seq_params.microbatch.kv_cache, self.runtime.kernels
        if packing.angles and self._rotates:
            query, key = kernels.rotation(query, packing.angles), kernels.rotation(key, packing.angles)
        value = value.contiguous()  # As a view, it would keep the queries and keys from before their rotation.
        # A norm of the user's may have widened the queries and keys, and autocast does not reach the flash kernel.
        query, key, value = (part.to(self.runtime.dtype) for part in (query, key, value))
        options = AttentionOptions(self.scale, self._dropout * self.training)
        if options.dropout:
            seed_default(query.device, *packing.microbatch.seed, *self._purpose)
        if kv_cache is None:
            return kernels.attention(query, key, value, packing.bounds, options)
        samples = enumerate(zip(*(part.split(packing.bounds.lengths) for part in (query, key, value)), strict=True))
        return torch.cat(
            [attend_sample(q, *kv_cache.extend(self._layer, n, k, v), options) for n, (q, k, v) in samples]
        )
