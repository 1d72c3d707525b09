"""The part of a parameter that one rank holds, in the coordinates of the whole. No layout is needed to read it."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from framework.model.spec.parameter_index import COLUMNS, ROWS, ParameterSpec

Stretch = tuple[int, int]
"""From a first index up to, but not including, another."""
Index = tuple[slice, ...]


@dataclass(frozen=True)
class TensorShard:
    axes: tuple[tuple[Stretch, ...], ...]
    """For each axis, the stretches of the whole that lie end to end in the piece."""

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "TensorShard":
        return cls(tuple(((0, size),) for size in shape))

    @classmethod
    def of(cls, weight: ParameterSpec, tp_rank: int, tp: int) -> "TensorShard":
        """Megatron's tensor-parallel split. The vocabulary alone may split unevenly, and so needs no padding."""
        shape = weight.shape
        axes = list(cls.whole(shape).axes)
        if weight.split == ROWS:
            # Whole groups are dealt out. In a single one, such as the gate's rows and the others, each part is split.
            size = shape[0] // (len(weight.parts) if weight.parts and weight.groups == 1 else 1)
            start, stop = shard_range(size, tp_rank, tp)
            axes[ROWS] = tuple((offset + start, offset + stop) for offset in range(0, shape[0], size))
        elif weight.split == COLUMNS:
            axes[COLUMNS] = (shard_range(shape[1], tp_rank, tp),)
        return cls(tuple(axes)) if tp > 1 else cls.whole(shape)

    @classmethod
    def from_json(cls, axes: Sequence[Sequence[Sequence[int]]]) -> "TensorShard":
        return cls(tuple(tuple((start, stop) for start, stop in axis) for axis in axes))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop in axis) for axis in self.axes)

    def shard(self, index: int, count: int) -> "TensorShard":
        """FSDP2's share of this piece: its rows are cut as `torch.chunk` cuts them."""
        size = math.ceil(self.shape[0] / count)
        rows = (
            (start + max(0, index * size - offset), min(stop, start + (index + 1) * size - offset))
            for offset, (start, stop) in _placed(self.axes[0])
        )
        return TensorShard((tuple((start, stop) for start, stop in rows if start < stop), *self.axes[1:]))

    def overlaps(self, other: "TensorShard") -> Iterator[tuple[Index, Index]]:
        """Each box that both pieces have, as an index into this one and an index into the other."""
        for box in itertools.product(*map(_common, self.axes, other.axes)):
            yield tuple(ours for ours, _ in box), tuple(theirs for _, theirs in box)

    def fill(self, target: Any, sources: Mapping["TensorShard", Any]) -> None:
        """Copies into `target`, which has this piece's shape, whatever other pieces hold of it."""
        for shard, source in sources.items():
            for ours, theirs in self.overlaps(shard):
                target[ours] = source[theirs]


def shard_range(size: int, index: int, count: int) -> Stretch:
    return size * index // count, size * (index + 1) // count


def _placed(axis: Sequence[Stretch]) -> Iterator[tuple[int, Stretch]]:
    """Each stretch, with the index in the piece at which it starts."""
    return zip(itertools.accumulate((stop - start for start, stop in axis), initial=0), axis, strict=False)


def _common(ours: Sequence[Stretch], theirs: Sequence[Stretch]) -> Iterator[tuple[slice, slice]]:
    for (here, (a, b)), (there, (c, d)) in itertools.product(_placed(ours), _placed(theirs)):
        if (start := max(a, c)) < (stop := min(b, d)):
            yield slice(here + start - a, here + stop - a), slice(there + start - c, there + stop - c)
