"""Context parallelism: each rank has a slice of a microbatch's tokens, and attends with its heads over all of them.

This is DeepSpeed's Ulysses. Ranks that gathered keys and values instead would have unequal work under the causal mask,
by amounts that depend on the samples' lengths, and would need an attention op for queries that start in mid-sample.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import mappings
from torch import Tensor

from framework.model.spec.tensor_shard import shard_range


@dataclass(frozen=True)
class ContextParallel:
    """Splits tokens over the ranks of `group`, in order and evenly. A rank may get none."""

    group: dist.ProcessGroup | None = None

    @property
    def size(self) -> int:
        return self.group.size() if self.group else 1

    @property
    def rank(self) -> int:
        return self.group.rank() if self.group else 0

    def own(self, tokens: int) -> slice:
        """This rank's slice of so many tokens, or heads."""
        return slice(*shard_range(tokens, self.rank, self.size))

    def counts(self, total: int) -> list[int]:
        """How many of these tokens, or heads, each rank has."""
        return [stop - start for start, stop in (shard_range(total, rank, self.size) for rank in range(self.size))]

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums a tensor that needs no gradient over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def gather(self, rows: Tensor, tokens: int, to_all: bool = False) -> Tensor:
        """Returns the rows of all the tokens on the first rank, or on every rank."""
        copies = self.size if to_all else 1
        sent = [len(rows) if rank < copies else 0 for rank in range(self.size)]
        received = self.counts(tokens) if self.rank < copies else [0] * self.size
        return self._all_to_all(torch.cat([rows] * copies) if copies > 1 else rows, sent, received)

    def scatter(self, rows: Tensor, tokens: int) -> Tensor:
        """Returns this rank's slice of the `rows` that the first rank has. The others give an empty tensor."""
        counts = self.counts(tokens)
        sent = counts if self.rank == 0 else [0] * self.size
        return self._all_to_all(rows, sent, [counts[self.rank] if rank == 0 else 0 for rank in range(self.size)])

    def attend(
        self,
        attention: Callable[[Tensor, Tensor, Tensor], Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        tokens: int,
    ) -> Tensor:
        """Applies `attention` to all the tokens and this rank's heads, between two all-to-alls.

        All tensors are this rank's tokens x all heads x head size. Query heads travel in bundles, each with its key and
        value head. A group that two ranks share is cut into smaller bundles, each with a copy of those two.
        """
        counts = self.counts(tokens)
        heads = self.counts(query.shape[1])
        group_size = query.shape[1] // key.shape[1]
        bundle = math.gcd(group_size, *itertools.accumulate(heads))
        if bundle < group_size:
            key, value = (tensor.repeat_interleave(group_size // bundle, dim=1) for tensor in (key, value))
        parts = query.unflatten(1, (-1, bundle)).flatten(2), key, value
        widths = [part.shape[2] for part in parts]
        own_heads = heads[self.rank]

        blocks = [block.flatten() for block in torch.cat(parts, dim=2).split([n // bundle for n in heads], dim=1)]
        row = own_heads // bundle * sum(widths)
        arrived = self._all_to_all(torch.cat(blocks), list(map(len, blocks)), [count * row for count in counts])
        arrived = arrived.view(tokens, -1, sum(widths))
        queries, keys, values = (part.contiguous() for part in arrived.split(widths, dim=2))
        output = attention(queries.view(tokens, own_heads, -1), keys, values)

        size = value.shape[2]
        sizes = [len(query) * count * size for count in heads]
        returned = self._all_to_all(output.flatten(), [count * own_heads * size for count in counts], sizes)
        by_rank = zip(returned.split(sizes), heads, strict=True)
        return torch.cat([block.view(len(query), count, size) for block, count in by_rank], dim=1)

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return mappings.all_to_all(self.group, rows, received, sent) if self.size > 1 else rows
