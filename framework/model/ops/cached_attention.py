"""Attention in generation: the samples' new tokens attend to themselves and to the keys and values in a cache.

The cache has a slot of `capacity` tokens for each sample that is being generated.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from framework.model.ops.attention import LARGEST_FLASH_HEAD, AttentionOptions, attend_sample, flash, padded_for_flash
from framework.system.devices import autocast, to_device


@dataclass(frozen=True)
class CacheBounds:
    """Where the samples of one forward pass are in the cache. All layers share its cached properties."""

    slots: list[int]
    positions: list[range]
    """The positions of each sample's new tokens."""
    capacity: int
    device: torch.device
    copies: Tensor | None = None
    """For the tokens that new samples take from others, as 3 x tokens: its slot, its new slot, and its position."""
    _masks: dict[int | None, Tensor] = field(default_factory=dict)

    @functools.cached_property
    def places(self) -> tuple[Tensor, ...]:
        """Each new token's slot, and its position."""
        slots = np.repeat(self.slots, [len(new) for new in self.positions])
        return to_device(np.stack([slots, np.concatenate(self.positions)]), self.device).unbind()

    @functools.cached_property
    def sample_slots(self) -> list[Tensor]:
        """Each sample's slot, and whether this pass has its first token."""
        is_new = [new.start == 0 for new in self.positions]
        return [to_device(np.array(each), self.device) for each in (self.slots, is_new)]

    @functools.cached_property
    def flash_arguments(self) -> dict[str, Tensor | int]:
        """With `seqused_k`, the kernel reads from `cum_seq_k` only where each sample's keys start."""
        lengths = [len(new) for new in self.positions]
        ends = [new.stop for new in self.positions]
        tensors = {
            "cum_seq_q": [0, *itertools.accumulate(lengths)],
            "cum_seq_k": [slot * self.capacity for slot in (*self.slots, max(self.slots) + 1)],
            "seqused_k": ends,
        }
        on_device = {name: to_device(np.array(each, np.int32), self.device) for name, each in tensors.items()}
        return {**on_device, "max_q": max(lengths), "max_k": max(ends)}

    @functools.cached_property
    def decoding_slots(self) -> Tensor:
        """The slots of the leading samples that have exactly one new token."""
        count = sum(1 for _ in itertools.takewhile(lambda new: len(new) == 1, self.positions))
        return to_device(np.array(self.slots[:count], np.int64), self.device)

    def decoding_mask(self, window: int | None) -> Tensor:
        """Masks the keys of decoding samples, as slots x 1 x 1 x positions. Other slots see their first position."""
        if window not in self._masks:
            slots = self.slots[: len(self.decoding_slots)]
            own = np.zeros(max(slots) + 1, np.int64)
            own[slots] = [new.start for new in self.positions[: len(slots)]]
            behind = own[:, None, None, None] - np.arange(own.max() + 1)
            self._masks[window] = to_device((behind < 0) | (behind >= (window or self.capacity)), self.device)
        return self._masks[window]


class LayerCache:
    """One layer's keys and values, each slots x capacity x heads x head size. They are allocated at their first use."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._tensors: list[Tensor] = []

    def store(self, key: Tensor, value: Tensor, bounds: CacheBounds, by_head: bool) -> list[Tensor]:
        """Adds the new keys and values, and returns all. `by_head` keeps a head's tokens together in memory."""
        if not self._tensors:
            for new in key, value:
                _, heads, size = new.shape
                shape = (heads, bounds.capacity) if by_head else (bounds.capacity, heads)
                zeros = new.new_zeros(self._slots, *shape, size)  # A weight of 0 would not hide a NaN.
                self._tensors.append(zeros.transpose(1, 2) if by_head else zeros)
        for cached, new in zip(self._tensors, (key, value), strict=True):
            cached.index_put_(bounds.places, new)
            if bounds.copies is not None:
                sources, slots, positions = bounds.copies
                cached.index_put_((slots, positions), cached[sources, positions])
        return self._tensors


CachedAttention = Callable[[Tensor, Tensor, Tensor, LayerCache, CacheBounds, AttentionOptions], Tensor]


def reference(
    query: Tensor, key: Tensor, value: Tensor, cache: LayerCache, bounds: CacheBounds, options: AttentionOptions
) -> Tensor:
    """Attends for all the decoding samples at once, and for each new prompt separately."""
    keys, values = cache.store(key, value, bounds, by_head=True)
    decoding = len(bounds.decoding_slots)
    outputs = [_decode(query[:decoding], keys, values, bounds, options)] if decoding else []
    start = decoding
    for slot, new in zip(bounds.slots[decoding:], bounds.positions[decoding:], strict=True):
        own = query[start : start + len(new)]
        outputs.append(attend_sample(own, keys[slot, : new.stop], values[slot, : new.stop], options))
        start += len(new)
    return torch.cat(outputs)


def _decode(query: Tensor, keys: Tensor, values: Tensor, bounds: CacheBounds, options: AttentionOptions) -> Tensor:
    """Attends with one query for each slot. The heads of a query group take the place of a sample's tokens."""
    hidden = bounds.decoding_mask(options.window)
    groups = keys.shape[2]
    slots, _, _, positions = hidden.shape
    queries = query.new_zeros(slots, *query.shape[1:]).index_copy_(0, bounds.decoding_slots, query)
    keys, values = (cached[:slots, :positions].transpose(1, 2).float() for cached in (keys, values))
    scale = query.shape[-1] ** -0.5 if options.scale is None else options.scale
    with autocast(query.device, None):  # On a CPU, these matmuls take half the time of SDPA.
        scores = (queries.unflatten(1, (groups, -1)).float() @ keys.mT).mul_(scale).masked_fill_(hidden, -torch.inf)
        if options.sinks is not None:
            scores = torch.cat([scores, options.sinks.float().view(groups, -1, 1).expand(slots, -1, -1, -1)], dim=-1)
        output = scores.softmax(dim=-1)[..., :positions] @ values
    return output.flatten(1, 2).index_select(0, bounds.decoding_slots).to(query.dtype)


def fast(
    query: Tensor, key: Tensor, value: Tensor, cache: LayerCache, bounds: CacheBounds, options: AttentionOptions
) -> Tensor:
    """Attends with one variable-length FlashAttention call, which needs CUDA and a 16-bit dtype."""
    if query.shape[-1] > LARGEST_FLASH_HEAD:
        return reference(query, key, value, cache, bounds, options)
    queries, new_keys, new_values = padded_for_flash(query, key, value)
    keys, values = (cached.flatten(0, 1) for cached in cache.store(new_keys, new_values, bounds, by_head=False))
    return flash(queries, keys, values, bounds.flash_arguments, options, query.shape[-1], value.shape[-1])
