"""Causal attention within each sample of a pack. All tensors are tokens x heads x head size.

Keys and values may have fewer heads than the queries, and values another head size.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from framework.model.ops.recomputation import recomputable
from framework.system.devices import to_device

_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""cuDNN makes a plan for each new length, which takes seconds for a pack."""
_FLASH_ALIGNMENT = 8


@dataclass(frozen=True)
class SampleBounds:
    """Where the samples of a pack start and end."""

    lengths: list[int]
    device: torch.device

    @cached_property
    def cu_seqlens(self) -> Tensor:
        return to_device(torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32), self.device)


@dataclass(frozen=True)
class AttentionOptions:
    scale: float | None = None
    """Of the scores. By default it is one over the root of the head size."""
    dropout: float = 0.0
    window: int | None = None
    """How many tokens each sees at most, itself included, as Hugging Face's `sliding_window`."""


class Attention(Protocol):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, bounds: SampleBounds, options: AttentionOptions
    ) -> Tensor: ...


def reference(query: Tensor, key: Tensor, value: Tensor, bounds: SampleBounds, options: AttentionOptions) -> Tensor:
    """One call a sample."""
    samples = zip(*(part.split(bounds.lengths) for part in (query, key, value)), strict=True)
    return recomputable(lambda *each: torch.cat(each), *(attend_sample(q, k, v, options) for q, k, v in samples))


def attend_sample(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Attention within one sample. In generation the queries are those of its last tokens only."""
    if query.is_cuda and query.dtype == torch.float32:
        # CUDA's one fused fp32 kernel takes no grouped queries, and the fallback keeps every score.
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
    earlier, window, mask = len(key) - len(query), options.window or len(key), None
    if earlier or window < len(key):
        mask = query.new_ones(len(query), len(key), dtype=torch.bool).tril(earlier).triu(earlier - window + 1)
    query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
    with sdpa_kernel(_WITHOUT_CUDNN):
        output = F.scaled_dot_product_attention(
            query, key, value, mask, options.dropout, is_causal=mask is None, scale=options.scale, enable_gqa=True
        )
    return output.squeeze(0).transpose(0, 1)


def fast(query: Tensor, key: Tensor, value: Tensor, bounds: SampleBounds, options: AttentionOptions) -> Tensor:
    """One variable-length FlashAttention call, which needs CUDA and a dtype of 16 bits.

    The public `varlen_attn` wraps this operator, but has no dropout and other arguments in each version of torch.
    """
    head_size, value_size, longest = query.shape[-1], value.shape[-1], max(bounds.lengths)
    size = max(head_size, value_size)
    size += -size % _FLASH_ALIGNMENT  # It takes one head size for all three. Channels of zeros change no score.
    output = torch.ops.aten._flash_attention_forward(
        *(part if part.shape[-1] == size else F.pad(part, (0, size - part.shape[-1])) for part in (query, key, value)),
        cum_seq_q=bounds.cu_seqlens,
        cum_seq_k=bounds.cu_seqlens,
        max_q=longest,
        max_k=longest,
        dropout_p=options.dropout,
        is_causal=True,
        return_debug_mask=False,
        scale=head_size**-0.5 if options.scale is None else options.scale,
        **({"window_size_left": options.window - 1, "window_size_right": 0} if options.window else {}),
    )[0]
    return output if value_size == size else output[..., :value_size]
