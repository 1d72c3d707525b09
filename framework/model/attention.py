"""Causal attention over packed samples, with rotary positions that restart at each sample."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from framework.model.randomness import seed_default
from framework.model.rotary import Rotary


@dataclass
class Past:
    """What generation remembers of one microbatch from round to round."""

    lengths: list[int]
    """Of each sample, before this round."""
    keys_and_values: dict[tuple[int, int], tuple[Tensor, Tensor]] = field(default_factory=dict)
    """By layer and sample."""

    def extend(self, layer: int, sample: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if sample >= len(self.lengths):  # the filler of sequence parallelism
            return key, value
        if earlier := self.keys_and_values.get((layer, sample)):
            key, value = torch.cat([earlier[0], key], dim=2), torch.cat([earlier[1], value], dim=2)
        self.keys_and_values[layer, sample] = key, value
        return key, value


@dataclass(frozen=True)
class Packing:
    """The layout of one microbatch. Megatron passes it on to the core attention as `packed_seq_params`."""

    lengths: list[int]
    cos: Tensor
    """Tokens x 1 x head size, as is `sin`, whose first half is negated."""
    sin: Tensor
    seed: tuple[int, ...]
    """Of this microbatch's dropout."""
    past: Past | None

    # What Megatron's attention reads of it.
    qkv_format = "thd"

    @classmethod
    def of(cls, lengths: Sequence[int], rotary: Rotary, seed: tuple[int, ...], past: Past | None) -> "Packing":
        device = rotary.frequencies.device
        spans = itertools.zip_longest(past.lengths if past else [], lengths, fillvalue=0)
        positions = torch.cat(
            [torch.arange(start, start + n, dtype=torch.float32, device=device) for start, n in spans]
        )
        angles = torch.outer(positions, rotary.frequencies)[:, None, :]
        cos, sin = angles.cos() * rotary.gain, angles.sin() * rotary.gain
        return cls(list(lengths), torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1), seed, past)

    def rotate(self, heads: Tensor) -> Tensor:
        return torch.addcmul(heads * self.cos, heads.roll(heads.shape[-1] // 2, dims=-1), self.sin).to(heads.dtype)


class PackedAttention(nn.Module):
    """Attends within each sample in turn, so the cost is not quadratic in the length of the pack."""

    def __init__(
        self, config: Any, layer_number: int, pg_collection: Any, softmax_scale: float | None = None, **_: Any
    ) -> None:
        super().__init__()
        self.scale, self._dropout = softmax_scale, config.attention_dropout
        self._layer = layer_number
        self._purpose = "attention", layer_number, pg_collection.tp.rank()  # Each rank has other heads.

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, *, packed_seq_params: Packing, **_: Any
    ) -> Tensor:
        """All tensors are tokens x heads x head size."""
        packing = packed_seq_params
        query, key = packing.rotate(query), packing.rotate(key)
        if query.is_cuda and query.dtype == torch.float32:
            # CUDA's one fused fp32 kernel takes no grouped queries, and the fallback keeps every score.
            key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
        parts, dropout = (query, key, value), self._dropout * self.training
        if dropout:
            seed_default(query.device, *packing.seed, *self._purpose)
        samples = zip(*(part.transpose(0, 1)[None].split(packing.lengths, dim=2) for part in parts), strict=True)
        outputs = []
        for sample, (q, k, v) in enumerate(samples):
            if packing.past:
                k, v = packing.past.extend(self._layer, sample, k, v)
            causal = q.shape[2] == k.shape[2]  # Otherwise there is one new token, which sees all the others.
            output = F.scaled_dot_product_attention(q, k, v, None, dropout, causal, scale=self.scale, enable_gqa=True)
            outputs.append(output.squeeze(0).transpose(0, 1))
        return torch.cat(outputs)
