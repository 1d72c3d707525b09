"""Causal attention over packed samples, with rotary positions that restart at each sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from framework.model.architecture import Architecture
from framework.model.randomness import seed_default


@dataclass(frozen=True)
class Packing:
    """The layout of one microbatch. Megatron passes it on to the core attention as `packed_seq_params`."""

    lengths: list[int]
    cos: Tensor
    """Tokens x 1 x head size, as is `sin`, whose first half is negated."""
    sin: Tensor
    seed: tuple[int, ...]
    """Of this microbatch's dropout."""

    # What Megatron's attention reads of it.
    qkv_format = "thd"

    @classmethod
    def of(cls, lengths: Sequence[int], frequencies: Tensor, seed: tuple[int, ...]) -> "Packing":
        positions = torch.cat([torch.arange(n, dtype=torch.float32, device=frequencies.device) for n in lengths])
        angles = torch.outer(positions, frequencies)[:, None, :]
        cos, sin = angles.cos(), angles.sin()
        return cls(list(lengths), torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1), seed)

    def rotate(self, heads: Tensor) -> Tensor:
        return torch.addcmul(heads * self.cos, heads.roll(heads.shape[-1] // 2, dims=-1), self.sin).to(heads.dtype)


def rotary_frequencies(architecture: Architecture) -> Tensor:
    size, scaling = architecture.kv_channels, architecture.rope_scaling
    frequencies = 1.0 / architecture.rotary_base ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    if scaling is None:
        return frequencies
    if scaling.rope_type == "linear":
        return frequencies / scaling.factor
    # Llama 3 stretches long waves, leaves short ones alone, and blends those between.
    turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
    kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    return torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))


class PackedAttention(nn.Module):
    """Attends within each sample in turn, so the cost is not quadratic in the length of the pack."""

    def __init__(
        self, config: Any, layer_number: int, pg_collection: Any, softmax_scale: float | None = None, **_: Any
    ) -> None:
        super().__init__()
        self.scale, self._dropout = softmax_scale, config.attention_dropout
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
        outputs = (
            F.scaled_dot_product_attention(
                q, k, v, dropout_p=dropout, is_causal=True, scale=self.scale, enable_gqa=True
            )
            for q, k, v in samples
        )
        return torch.cat([output.squeeze(0).transpose(0, 1) for output in outputs])
