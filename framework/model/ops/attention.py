"""Causal attention within each sample of a pack. All tensors are tokens x heads x head size.

Keys and values may have fewer heads than the queries, and values another head size.
"""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from framework.model.ops.padding import ALIGNMENT, aligned
from framework.model.ops.recomputation import recomputable
from framework.system.devices import to_device

_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All SDPA backends except cuDNN, which makes a plan for each new length. That takes seconds for a pack."""
_BLOCK_QUERIES = 256


@dataclass(frozen=True)
class SampleBounds:
    """The boundaries of the samples in a pack, as lengths and as FlashAttention takes them."""

    lengths: list[int]
    device: torch.device

    @cached_property
    def flash_arguments(self) -> dict[str, Tensor | int]:
        starts = to_device(torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32), self.device)
        return {"cum_seq_q": starts, "cum_seq_k": starts, "max_q": max(self.lengths), "max_k": max(self.lengths)}


@dataclass(frozen=True)
class AttentionOptions:
    """The softmax scale, the dropout rate, the sliding window and the sinks of an attention call."""

    scale: float | None = None
    """By default it is one over the square root of the head size."""
    dropout: float = 0.0
    window: int | None = None
    """The most tokens that a query attends to, itself included, as Hugging Face's `sliding_window`."""
    sinks: Tensor | None = None
    """For each query head, one more logit of its softmax, whose share of the attention is lost."""


Attention = Callable[[Tensor, Tensor, Tensor, SampleBounds, AttentionOptions], Tensor]


def reference(query: Tensor, key: Tensor, value: Tensor, bounds: SampleBounds, options: AttentionOptions) -> Tensor:
    """Attends with one `scaled_dot_product_attention` call per sample."""
    if len(bounds.lengths) == 1:
        return attend_sample(query, key, value, options)
    samples = zip(*(tensor.split(bounds.lengths) for tensor in (query, key, value)), strict=True)
    return recomputable(lambda *each: torch.cat(each), *(attend_sample(q, k, v, options) for q, k, v in samples))


def attend_sample(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Attention within one sample. In generation the queries are those of its last tokens only.

    Memory stays linear in the sample. A mask, and dropout on a CPU, take an entry for every query and key, so they
    take the queries a block at a time, and again in the backward pass.
    """
    has_mask = (options.window or len(key)) < len(key) or options.sinks is not None
    is_quadratic = has_mask or (options.dropout and query.is_cpu)
    if not is_quadratic or len(query) <= _BLOCK_QUERIES:
        return _attend(query, key, value, options)
    outputs = []
    end = len(key) - len(query)
    for block in query.split(_BLOCK_QUERIES):
        start = max(0, end + 1 - (options.window or len(key)))
        end += len(block)
        outputs.append(checkpoint(_attend, block, key[start:end], value[start:end], options, use_reentrant=False))
    return torch.cat(outputs)


def _attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    scale = query.shape[-1] ** -0.5 if options.scale is None else options.scale
    value_size = value.shape[-1]
    earlier = len(key) - len(query)
    window = options.window or len(key)
    mask = None
    if earlier or window < len(key) or options.sinks is not None:
        mask = query.new_ones(len(query), len(key), dtype=torch.bool).tril(earlier).triu(earlier - window + 1)
        if options.sinks is not None:
            query, key, value = _with_sink(query, key, value, options.sinks / scale)
            mask = F.pad(mask, (0, 1), value=1)
    if query.is_cpu:  # Its one fused kernel takes one head size, and the fallback keeps every score.
        query, key, value = _padded(max(query.shape[-1], value.shape[-1]), query, key, value)
    elif query.is_cuda and query.dtype == torch.float32:  # CUDA's one fused fp32 kernel takes no grouped queries.
        key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1) for tensor in (key, value))
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    with sdpa_kernel(_WITHOUT_CUDNN) if query.is_cuda else contextlib.nullcontext():
        output = F.scaled_dot_product_attention(
            query, key, value, mask, options.dropout, is_causal=mask is None, scale=scale, enable_gqa=True
        )
    output = output.squeeze(0).transpose(0, 1)
    return output if output.shape[-1] == value_size else output[..., :value_size]


def _with_sink(query: Tensor, key: Tensor, value: Tensor, logits: Tensor) -> list[Tensor]:
    """Appends a token without a value, whose key reads only a new channel, in which each query has its head's logit."""
    size = query.shape[-1]
    query = torch.cat([query, logits.to(query.dtype)[:, None].expand(len(query), -1, 1)], dim=-1)
    sink = F.pad(key.new_ones(1, key.shape[1], 1), (size, 0))
    key = torch.cat([F.pad(key, (0, 1)), sink])
    value = F.pad(value, (0, 0, 0, 0, 0, 1))
    return _padded(max(size, value.shape[-1]) + ALIGNMENT, query, key, value)


def _padded(size: int, *tensors: Tensor) -> list[Tensor]:
    """Pads the heads to `size` with channels of zeros, which change no score."""
    return [x if x.shape[-1] == size else F.pad(x, (0, size - x.shape[-1])) for x in tensors]


def fast(query: Tensor, key: Tensor, value: Tensor, bounds: SampleBounds, options: AttentionOptions) -> Tensor:
    """Attends with one variable-length FlashAttention call, which needs CUDA and a 16-bit dtype."""
    queries, keys, values = padded_for_flash(query, key, value)
    return flash(queries, keys, values, bounds.flash_arguments, options, query.shape[-1], value.shape[-1])


def padded_for_flash(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Pads all three to one aligned head size, which FlashAttention needs."""
    return _padded(aligned(max(query.shape[-1], value.shape[-1])), query, key, value)


def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: dict[str, Tensor | int],
    options: AttentionOptions,
    head_size: int,
    value_size: int,
) -> Tensor:
    """Calls FlashAttention. The two sizes are those before the padding.

    The public `varlen_attn` wraps this operator, but has no dropout and other arguments in each version of torch.
    """
    arguments = {
        **bounds,
        "dropout_p": options.dropout,
        "is_causal": True,
        "scale": head_size**-0.5 if options.scale is None else options.scale,
        **({"window_size_left": options.window - 1, "window_size_right": 0} if options.window else {}),
    }
    if options.sinks is None:
        output = torch.ops.aten._flash_attention_forward(query, key, value, return_debug_mask=False, **arguments)[0]
    else:
        output = _FlashWithSinks.apply(query, key, value, options.sinks, arguments)
    return output if value_size == output.shape[-1] else output[..., :value_size]


class _FlashWithSinks(torch.autograd.Function):
    """A sink only adds to the softmax's denominator, which the backward kernel takes as an argument."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, arguments: Any) -> Tensor:
        output, of_keys, state, unused, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, return_debug_mask=False, **arguments
        )
        logsumexp = torch.logaddexp(of_keys, sinks.to(of_keys.dtype)[:, None])  # heads x tokens
        output *= (of_keys - logsumexp).exp().T[..., None]
        ctx.arguments = arguments | {"rng_state": state, "unused": unused}
        ctx.save_for_backward(query, key, value, output, logsumexp, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *parts, output, logsumexp, sinks = ctx.saved_tensors
        gradient = gradient.contiguous()
        for_parts = torch.ops.aten._flash_attention_backward(gradient, *parts, output, logsumexp, **ctx.arguments)
        along_output = (gradient * output).sum(dim=-1, dtype=logsumexp.dtype).T
        return *for_parts, -((sinks[:, None] - logsumexp).exp() * along_output).sum(dim=1).to(sinks.dtype), None
