"""Flat buffers of weights and of their gradients, which one collective gathers or reduces."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from framework.distributed.collectives import Pending, start_all_gather, start_reduce_scatter, wait
from framework.distributed.groups import DataParallelGroups

_ALIGNMENT = 64


class BucketOptions(NamedTuple):
    """What the parameters of one bucket have in common."""

    groups: DataParallelGroups
    of_experts: bool
    dtype: torch.dtype
    """The dtype of the weights that the model computes with."""
    communication_dtype: torch.dtype | None
    """The dtype in which the gradients are reduced. Frozen weights have none."""
    frees_weights: bool = False
    """Whether the whole weights exist only during a pass, as at ZeRO 3."""
    frees_gradients: bool = False
    """Whether the whole gradients exist only for a microbatch, as from ZeRO 2."""


class Bucket:
    """Allocates parameters as views of one tensor, and their fp32 gradients as views of another.

    ZeRO shards each parameter by rows, which are padded to a multiple of the ranks. A collective needs each rank's rows
    of all the parameters side by side, so they are copied into that order and back.

    | Buffer       | Holds                 | Its memory                                                        |
    | ------------ | --------------------- | ----------------------------------------------------------------- |
    | `_weights`   | the whole weights     | is there always, or with `frees_weights` during a pass            |
    | `_shard`     | this rank's masters   | is its own, unless they can be rows of `_weights`: then `None`    |
    | `_gradients` | the whole gradients   | is there always, or with `frees_gradients` for a microbatch       |
    | `_reduced`   | this rank's gradients | is the start of `_gradients`, or with `frees_gradients` its own   |
    """

    def __init__(self, shapes: Mapping[str, torch.Size], options: BucketOptions, device: torch.device) -> None:
        self.options = options
        self._group = options.groups.shards
        self._trains = options.communication_dtype is not None
        count = self._group.size()
        rows = {name: math.ceil(shape[0] / count) for name, shape in shapes.items()}
        sizes = {name: rows[name] * math.prod(shape[1:]) for name, shape in shapes.items()}
        # Odd sizes go last, so that matrices stay aligned. Those of one shape follow each other, as experts must.
        names = sorted(shapes, key=lambda name: (-math.gcd(sizes[name], _ALIGNMENT), shapes[name]))
        self._sizes = [sizes[name] for name in names]
        shard_size = sum(self._sizes)
        self._is_in_order = count == 1 or len(names) == 1

        def whole(flat: Tensor) -> dict[str, Tensor]:
            slots = zip(names, self._by_rank(flat), strict=True)
            return {name: slot.view(-1)[: shapes[name].numel()].view(shapes[name]) for name, slot in slots}

        def own(slots: list[Tensor]) -> dict[str, Tensor]:
            views = {name: slot.view(-1, *shapes[name][1:]) for name, slot in zip(names, slots, strict=True)}
            rank = self._group.rank()
            return {name: view[: max(0, shapes[name][0] - rank * rows[name])] for name, view in views.items()}

        self._weights = torch.empty(count * shard_size, dtype=options.dtype, device=device)
        self._weight_slots = self._by_rank(self._weights)
        master_dtype = torch.float32 if self._trains else options.dtype
        has_own_shard = options.frees_weights or master_dtype != options.dtype
        self._shard = self._weights.new_empty(shard_size, dtype=master_dtype) if has_own_shard else None
        self.parameters = {name: _parameter(view, self._trains) for name, view in whole(self._weights).items()}
        """What the model computes with."""
        self.shards = own(self._own_weights())
        """This rank's rows of the weights, in fp32 if they train. If they can be, they are views of `parameters`."""

        self.shard_gradients: dict[str, Tensor] = {}
        """The gradients of `shards`, once they are reduced."""
        if self._trains:
            self._gradients = torch.empty_like(self._weights, dtype=torch.float32)
            self._gradient_slots = self._by_rank(self._gradients)
            # If the whole gradients are reduced only once, the result can overwrite them.
            self._reduced = self._gradients.new_empty(shard_size) if options.frees_gradients else self._gradients
            self._reduced = self._reduced[:shard_size]
            self.shard_gradients = own(list(self._reduced.split(self._sizes)))
            for name, gradient in whole(self._gradients).items():
                self.parameters[name].grad_dtype = torch.float32
                self.parameters[name].grad = gradient
            _free(self._gradients)  # A run that only evaluates never needs them.
            _free(self._reduced)

        self._is_stale = False
        self._gathering: tuple[Tensor, Pending] | None = None
        self.release()

    def invalidate(self) -> None:
        """Notes that `shards` have changed."""
        self._is_stale = self._group.size() > 1 or self._shard is not None

    @torch.no_grad()
    def prefetch(self) -> None:
        """Starts to gather the whole weights, unless they are up to date."""
        if not self._is_stale or self._gathering:
            return
        _allocate(self._weights)
        rows = (self._weights if self._is_in_order else torch.empty_like(self._weights)).view(self._group.size(), -1)
        rows[self._group.rank()].copy_(torch.cat(self._own_weights()) if self._shard is None else self._shard)
        self._gathering = rows, start_all_gather(rows, self._group) if len(rows) > 1 else []

    @torch.no_grad()
    def gather(self) -> None:
        """Makes the whole weights up to date."""
        self.prefetch()
        if self._gathering:
            rows, pending = self._gathering
            self._gathering = None
            self._is_stale = False
            wait(pending)
            if not self._is_in_order:
                torch.split_with_sizes_copy(rows, self._sizes, dim=1, out=self._weight_slots)

    def release(self) -> None:
        """Ends a pass's use of the whole weights."""
        if self.options.frees_weights:
            _free(self._weights)
            self._is_stale = True

    def accumulator(self) -> Tensor:
        """The tensor in which a step's gradients add up."""
        return _allocate(self._reduced if self.options.frees_gradients else self._gradients)

    def open_gradients(self) -> None:
        """Makes the whole gradients ready for a microbatch to add to them."""
        if self.options.frees_gradients:
            _allocate(self._gradients).zero_()

    def reduce(self, is_last: bool) -> Iterator[Pending]:
        """Sums the gradients over the shards and, if they are the step's last, over the copies.

        It yields the collectives that it has started, and must be resumed once they are over.
        """
        dtype = self.options.communication_dtype
        copies = self.options.groups.copies
        if self._group.size() > 1:
            needs_copy = self.options.frees_gradients or not self._is_in_order
            rows = (torch.cat(self._gradient_slots, dim=1) if needs_copy else self._gradient_slots[0]).to(dtype)
            received, pending = start_reduce_scatter(rows, self._group)
            if self.options.frees_gradients:
                _free(self._gradients)
            yield pending
            if not self.options.frees_gradients:
                self._reduced.zero_()
            for term in received:
                self._reduced += term
        if is_last and copies.size() > 1:
            summed = self._reduced.to(dtype)
            yield [dist.all_reduce(summed, group=copies, async_op=True)]
            self._reduced.copy_(summed)

    @property
    def allocated_bytes(self) -> int:
        tensors = [self._weights, self._shard, *([self._gradients, self._reduced] if self._trains else [])]
        return sum(storage.nbytes() for storage in {t.untyped_storage() for t in tensors if t is not None})

    def _by_rank(self, flat: Tensor) -> list[Tensor]:
        """Splits a whole buffer into its parameters, each as ranks x elements."""
        count = self._group.size()
        return [slot.view(count, -1) for slot in flat.split([count * size for size in self._sizes])]

    def _own_weights(self) -> list[Tensor]:
        if self._shard is None:
            return [slot[self._group.rank()] for slot in self._weight_slots]
        return list(self._shard.split(self._sizes))


def _parameter(view: Tensor, trains: bool) -> nn.Parameter:
    """A parameter in this memory. It has a version counter of its own, so that autograd sees no change in a gather."""
    parameter = nn.Parameter(view.new_empty(0), requires_grad=trains)
    parameter.data = view
    return parameter


def _free(flat: Tensor) -> None:
    """Frees a tensor's memory. Its views, and those that autograd has saved, are valid again after `_allocate`."""
    flat.untyped_storage().resize_(0)


def _allocate(flat: Tensor) -> Tensor:
    if not flat.untyped_storage().nbytes():
        flat.untyped_storage().resize_(flat.nbytes)
    return flat
