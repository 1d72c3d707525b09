"""The shard of a parameter that one rank holds, under tensor parallelism and ZeRO."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from framework.model.spec.parameter import COLUMNS, ROWS, ParameterSpec

Interval = tuple[int, int]
"""A half-open range of indices: start and stop."""
Index = tuple[slice, ...]


@dataclass(frozen=True)
class TensorShard:
    """A region of a tensor, in the full tensor's coordinates, so that it can be read under any parallel layout."""

    axes: tuple[tuple[Interval, ...], ...]
    """For each axis, the intervals of the full tensor that the shard concatenates."""

    @classmethod
    def full(cls, shape: Sequence[int]) -> "TensorShard":
        return cls(tuple(((0, size),) for size in shape))

    @classmethod
    def of(cls, spec: ParameterSpec, tp_rank: int, tp: int) -> "TensorShard":
        """A rank's tensor-parallel shard, as in Megatron. Only the vocabulary may split unevenly; it is not padded."""
        shape = spec.shape
        axes = list(cls.full(shape).axes)
        if spec.split == ROWS:
            # Ranks get whole groups. With a single group, as for gate and up, each projection is sharded separately.
            size = shape[0] // (len(spec.projections) if spec.projections and spec.groups == 1 else 1)
            start, stop = shard_range(size, tp_rank, tp)
            axes[ROWS] = tuple((offset + start, offset + stop) for offset in range(0, shape[0], size))
        elif spec.split == COLUMNS:
            axes[COLUMNS] = (shard_range(shape[1], tp_rank, tp),)
        return cls(tuple(axes)) if tp > 1 else cls.full(shape)

    @classmethod
    def from_json(cls, axes: Sequence[Sequence[Sequence[int]]]) -> "TensorShard":
        return cls(tuple(tuple((start, stop) for start, stop in axis) for axis in axes))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop in axis) for axis in self.axes)

    def zero_shard(self, index: int, count: int) -> "TensorShard":
        """ZeRO's shard `index` of `count` of this shard, whose rows are split as by `torch.chunk`."""
        size = math.ceil(self.shape[0] / count)
        rows = (
            (start + max(0, index * size - offset), min(stop, start + (index + 1) * size - offset))
            for offset, (start, stop) in _with_offsets(self.axes[0])
        )
        return TensorShard((tuple((start, stop) for start, stop in rows if start < stop), *self.axes[1:]))

    def overlaps(self, other: "TensorShard") -> Iterator[tuple[Index, Index]]:
        """Yields each block that both shards hold, as an index into this one and an index into the other."""
        for box in itertools.product(*map(_intersections, self.axes, other.axes)):
            yield tuple(ours for ours, _ in box), tuple(theirs for _, theirs in box)

    def fill(self, target: Any, sources: Mapping["TensorShard", Any]) -> None:
        """Copies into `target`, which has this shard's shape, the regions of it that the `sources` hold."""
        for shard, source in sources.items():
            for ours, theirs in self.overlaps(shard):
                target[ours] = source[theirs]


def shard_range(size: int, index: int, count: int) -> Interval:
    """Interval `index` of the `count` nearly equal ones that `range(size)` is split into."""
    return size * index // count, size * (index + 1) // count


def _with_offsets(axis: Sequence[Interval]) -> Iterator[tuple[int, Interval]]:
    """Pairs each interval with the index in the shard at which it starts."""
    return zip(itertools.accumulate((stop - start for start, stop in axis), initial=0), axis, strict=False)


def _intersections(ours: Sequence[Interval], theirs: Sequence[Interval]) -> Iterator[tuple[slice, slice]]:
    """Yields each range that two shards share on one axis, as a slice of ours and a slice of theirs."""
    for (here, (a, b)), (there, (c, d)) in itertools.product(_with_offsets(ours), _with_offsets(theirs)):
        start = max(a, c)
        stop = min(b, d)
        if start < stop:
            yield slice(here + start - a, here + stop - a), slice(there + start - c, there + stop - c)
