"""Causal attention over packed samples, with rotary positions that restart at each sample."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from framework.model.microbatch import Microbatch
from framework.model.randomness import seed_default
from framework.model.recipes import with_recipe
from framework.model.rotary import Rotation


@dataclass(frozen=True)
class Packing:
    """Megatron passes it on from the chunk to each layer and its core attention, as `packed_seq_params`."""

    microbatch: Microbatch
    lengths: list[int]
    """The microbatch's, and that of the filler of sequence parallelism."""
    rotation: Rotation | None

    # What Megatron's attention reads of it.
    qkv_format = "thd"


class PackedAttention(nn.Module):
    """Attends within each sample in turn, so the cost is not quadratic in the length of the pack."""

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
        packing, past = packed_seq_params, packed_seq_params.microbatch.past
        if packing.rotation and self._rotates:
            query, key = packing.rotation(query), packing.rotation(key)
        value = value.contiguous()  # As a view, it would keep the queries and keys from before their rotation.
        if query.is_cuda and query.dtype == torch.float32:
            # CUDA's one fused fp32 kernel takes no grouped queries, and the fallback keeps every score.
            key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
        parts, dropout = (query, key, value), self._dropout * self.training
        if dropout:
            seed_default(query.device, *packing.microbatch.seed, *self._purpose)
        samples = zip(*(part.transpose(0, 1)[None].split(packing.lengths, dim=2) for part in parts), strict=True)
        outputs = []
        for sample, (q, k, v) in enumerate(samples):
            if past:
                k, v = past.extend(self._layer, sample, k, v)
            causal = q.shape[2] == k.shape[2]  # Otherwise there is one new token, which sees all the others.
            output = F.scaled_dot_product_attention(q, k, v, None, dropout, causal, scale=self.scale, enable_gqa=True)
            outputs.append(output.squeeze(0).transpose(0, 1))
        return with_recipe(lambda *each: torch.cat(each), *outputs)
