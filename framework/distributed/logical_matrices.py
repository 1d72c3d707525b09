"""Lets an optimizer work on whole, separate matrices, although its rank holds one shard of a fused parameter."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from framework.model.ops.fused_weights import fuse, split
from framework.model.spec.parameter import ParameterSpec
from framework.model.spec.tensor_shard import TensorShard


@dataclass(frozen=True)
class LogicalMatrices:
    """The whole matrices behind one shard. Each matrix of a layer has one as its attribute `logical_matrices`."""

    spec: ParameterSpec
    shard: TensorShard
    groups: tuple[dist.ProcessGroup, ...] = ()
    """The groups across which the parameter is sharded."""
    compute_dtype: torch.dtype = torch.float32
    """The dtype of the model's matmuls."""

    def map(self, function: Callable[[Tensor], Tensor], local: Tensor) -> Tensor:
        """Applies `function` to each whole matrix of which `local` is this rank's shard.

        It returns this rank's shard of the result. It is a collective, so all ranks must call it in the same order.
        """
        whole = self._padded_with_zeros(local)
        for group in self.groups:
            dist.all_reduce(whole, group=group)
        return self._own_shard(self._applied(function, whole))

    def _padded_with_zeros(self, local: Tensor) -> Tensor:
        full = TensorShard.full(self.spec.shape)
        whole = local.new_zeros(full.shape)
        full.fill(whole, {self.shard: local})
        return whole

    def _applied(self, function: Callable[[Tensor], Tensor], whole: Tensor) -> Tensor:
        return fuse([function(matrix) for matrix in split(whole, self.spec)], self.spec.groups)

    def _own_shard(self, whole: Tensor) -> Tensor:
        own = whole.new_empty(self.shard.shape)
        self.shard.fill(own, {TensorShard.full(self.spec.shape): whole})
        return own


def map_shared(
    function: Callable[[Tensor], Tensor], weights: Sequence[Any], local_of: Callable[[Any], Tensor]
) -> Iterator[tuple[Any, Tensor]]:
    """Yields each weight with `weight.logical_matrices.map(function, local_of(weight))`, but shares out the work.

    The ranks that shard weights of one shape take one each, and work at the same time.
    """
    alike = defaultdict(list)
    for weight in weights:
        alike[weight.logical_matrices.groups, weight.logical_matrices.spec.shape].append(weight)
    for (groups, _), same in alike.items():
        workers = list(itertools.product(*(range(group.size()) for group in groups)))
        own = tuple(group.rank() for group in groups)
        for start in range(0, len(same), len(workers)):
            turn = dict(zip(workers, same[start:], strict=False))
            wholes = {worker: w.logical_matrices._padded_with_zeros(local_of(w)) for worker, w in turn.items()}
            for worker, whole in wholes.items():
                for group, rank in _path_to(worker, groups):
                    dist.reduce(whole, group=group, group_dst=rank)
            if own in turn:
                wholes[own] = turn[own].logical_matrices._applied(function, wholes[own]).contiguous()
            for worker, whole in wholes.items():
                for group, rank in reversed(_path_to(worker, groups)):
                    dist.broadcast(whole, group=group, group_src=rank)
                yield turn[worker], turn[worker].logical_matrices._own_shard(whole)


def _path_to(worker: Sequence[int], groups: Sequence[dist.ProcessGroup]) -> list[tuple[dist.ProcessGroup, int]]:
    """The groups in which this rank takes part in a reduction to `worker`, each with the rank that receives it."""
    path = []
    for group, rank in zip(groups, worker, strict=True):
        path.append((group, rank))
        if group.rank() != rank:
            break
    return path
