"""Causal attention over a forest of samples: each token attends to itself and its ancestors.

All tensors are tokens x heads x head size. Keys and values may have fewer heads than the queries, and values another
head size.
"""

import contextlib
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from framework.model.ops import cpu_attention, flash_attention
from framework.model.ops.padding import ALIGNMENT, aligned
from framework.model.ops.recomputation import recomputable
from framework.model.spec.forest import Forest
from framework.system.devices import to_device

_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All SDPA backends except cuDNN, which makes a plan for each new length. That takes seconds for a pack."""
_BLOCK_QUERIES = 256
LARGEST_FLASH_HEAD = 256


@dataclass(frozen=True)
class SampleBounds:
    """A microbatch's forest, in the forms that the kernels take. All layers share its cached properties."""

    forest: Forest
    device: torch.device

    @property
    def lengths(self) -> list[int]:
        """The number of rows of each sample. A user's layer gets only samples that share nothing."""
        return list(map(len, self.forest.spans()))

    @cached_property
    def ancestors(self) -> list[list[tuple[int, int]]]:
        return self.forest.ancestors()

    @cached_property
    def blocks(self) -> list[cpu_attention.Block]:
        return cpu_attention.blocks_of(self.forest)

    @cached_property
    def flash_arguments(self) -> dict[str, Tensor | int]:
        """Each sample is a sequence. Its queries are its own tokens, and its keys all its tokens."""
        counts = self.lengths, self.forest.lengths
        starts = torch.tensor([[0, *itertools.accumulate(each)] for each in counts], dtype=torch.int32)
        of_queries, of_keys = to_device(starts, self.device)
        return {"cum_seq_q": of_queries, "cum_seq_k": of_keys, "max_q": max(counts[0]), "max_k": max(counts[1])}

    @cached_property
    def key_rows(self) -> Tensor | None:
        """The rows of those keys, unless they are all the rows in order."""
        return to_device(self.forest.token_rows(), self.device) if self.forest.has_branches else None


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
    if len(bounds.forest.lengths) == 1:
        return attend_sample(query, key, value, options)
    lengths = bounds.lengths
    queries, keys, values = (tensor.split(lengths) for tensor in (query, key, value))

    def attend_joined(own: Tensor, *parts: Tensor) -> Tensor:
        return attend_sample(own, torch.cat(parts[0::2]), torch.cat(parts[1::2]), options)

    outputs = []
    for sample, ancestors in enumerate(bounds.ancestors):
        own = keys[sample], values[sample]
        if ancestors:  # The joined keys and values are not saved, or a shared token would take memory for each sample.
            shared = [each[earlier][:count] for earlier, count in ancestors for each in (keys, values)]
            outputs.append(checkpoint(attend_joined, queries[sample], *shared, *own, use_reentrant=False))
        else:
            outputs.append(attend_sample(queries[sample], *own, options))
    return recomputable(lambda *each: torch.cat(each), *outputs)


def attend_sample(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Attention within one sample. The queries may be those of its last tokens only.

    Memory stays linear in the sample. A mask, and dropout on a CPU, take an entry for every query and key, so they
    take the queries a block at a time, and again in the backward pass.
    """
    has_mask = len(query) < len(key) or (options.window or len(key)) < len(key) or options.sinks is not None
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
    """Attends with one variable-length FlashAttention call, which needs a 16-bit dtype. A CPU has its own way."""
    if query.is_cpu:
        return _on_a_cpu(query, key, value, bounds, options)
    if query.shape[-1] > LARGEST_FLASH_HEAD:
        return reference(query, key, value, bounds, options)
    queries, keys, values = padded_for_flash(query, key, value)
    sizes = query.shape[-1], value.shape[-1]
    return flash(queries, keys, values, bounds.flash_arguments, options, *sizes, bounds.key_rows)


def _on_a_cpu(query: Tensor, key: Tensor, value: Tensor, bounds: SampleBounds, options: AttentionOptions) -> Tensor:
    has_mask = options.sinks is not None or (options.window or math.inf) < max(bounds.forest.lengths)
    if has_mask or options.dropout or query.dtype != torch.float32 or query.shape[-1] != value.shape[-1]:
        return reference(query, key, value, bounds, options)
    return cpu_attention.BlockAttention.apply(query, key, value, bounds.blocks, options.scale)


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
    key_rows: Tensor | None = None,
) -> Tensor:
    """Calls FlashAttention. The two sizes are those before the padding."""
    arguments = {
        **bounds,
        "dropout_p": options.dropout,
        "is_causal": True,
        "scale": head_size**-0.5 if options.scale is None else options.scale,
        **({"window_size_left": options.window - 1, "window_size_right": 0} if options.window else {}),
    }
    output = flash_attention.attend(query, key, value, options.sinks, key_rows, arguments)
    return output if value_size == output.shape[-1] else output[..., :value_size]
