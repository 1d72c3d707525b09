"""ZeRO's two collectives, started in the background. Their tensors have one row for each rank of the group.

On a CPU they are built from broadcasts and an all-to-all, because gloo's own versions take three times as long.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from framework.system.compat import all_gather_single, reduce_scatter_single

Pending = list[Any]
"""The `Work` of collectives that are under way. On a GPU, waiting for one holds up the stream, and not the host."""


def wait(pending: Pending) -> None:
    while pending:
        pending.pop(0).wait()


def start_all_gather(rows: Tensor, group: dist.ProcessGroup) -> Pending:
    """Starts to fill in the other ranks' `rows`."""
    if rows.is_cpu:
        return [dist.broadcast(row, group=group, group_src=rank, async_op=True) for rank, row in enumerate(rows)]
    return [all_gather_single(rows.view(-1), rows[group.rank()], group, async_op=True)]


def start_reduce_scatter(rows: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Pending]:
    """Starts to send each rank its row. The rows of the tensor that it returns will add up to this rank's sum."""
    if rows.is_cpu:
        received = torch.empty_like(rows)
        return received, [dist.all_to_all_single(received, rows, group=group, async_op=True)]
    received = torch.empty_like(rows[:1])
    return received, [reduce_scatter_single(received.view(-1), rows.view(-1), group=group, async_op=True)]
