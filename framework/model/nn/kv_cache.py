"""What generation keeps from one token to the next: a slot for each sample, and each block's state."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from framework.model.ops.cached_attention import CacheBounds

State = TypeVar("State")


class KVCache:
    """Has room for `slots` samples of `capacity` tokens each. A sample keeps its slot, and leaves it to a later one."""

    bounds: CacheBounds
    """The slots and positions of the current forward pass."""

    def __init__(self, slots: int, capacity: int, device: torch.device) -> None:
        self.slots = slots
        self.capacity = capacity
        self._device = device
        self._states: dict[object, Any] = {}
        self._slot_of: dict[int | None, int] = {}
        self._length_of: dict[int | None, int] = {}

    def state_of(self, module: object, new_state: Callable[[int], State]) -> State:
        """A module's decoding state, such as its keys and values. `new_state` makes one for a number of slots."""
        if module not in self._states:
            self._states[module] = new_state(self.slots)
        return self._states[module]

    def begin_pass(self, numbers: Sequence[int | None], new_tokens: Sequence[int]) -> None:
        """Names the samples of the next forward pass, and forgets all others. One without a number is a dummy.

        It raises `ValueError` if they do not fit.
        """
        kept = {number: self._slot_of[number] for number in numbers if number is not None and number in self._slot_of}
        starts = [self._length_of[number] if number in kept else 0 for number in numbers]
        positions = [range(start, start + count) for start, count in zip(starts, new_tokens, strict=True)]
        if len(numbers) > self.slots or any(new.stop > self.capacity for new in positions):
            raise ValueError(f"they exceed a cache of {self.slots} samples of {self.capacity} tokens")
        free = iter(sorted(set(range(self.slots)).difference(kept.values())))
        slots = [kept[number] if number in kept else next(free) for number in numbers]
        self._slot_of = dict(zip(numbers, slots, strict=True))
        self._length_of = {number: new.stop for number, new in zip(numbers, positions, strict=True)}
        self.bounds = CacheBounds(slots, positions, self.capacity, self._device)
