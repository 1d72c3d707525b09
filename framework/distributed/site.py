"""A site's `torch.distributed` world: its process groups, and the messages between its root and the other ranks."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from framework.link.frames import Frame, receive_frame, send_frame

_FOREVER = timedelta(days=365)


def post(operation: Callable[..., Any], tensor: Tensor, pair: dist.ProcessGroup) -> Any:
    """Starts `dist.isend` or `dist.irecv` in a group of two. Unbatched, NCCL would build another communicator."""
    (work,) = dist.batch_isend_irecv([dist.P2POp(operation, tensor, group=pair, group_peer=1 - dist.get_rank(pair))])
    return work


def share_gpu(rank: int) -> None:
    """Lets ranks share a GPU, which NCCL refuses within a host. They pose as separate hosts, and use sockets."""
    os.environ |= {"NCCL_HOSTID": f"horseshoe-rank-{rank}", "NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}
    os.environ.setdefault("NCCL_SOCKET_IFNAME", os.environ.get("GLOO_SOCKET_IFNAME", "lo"))


class Site:
    """The ranks of one `torch.distributed` world. They go by their global numbers, and the first is the root.

    Every rank of the site must create the site, and each of its groups, in the same order.
    """

    def __init__(self, ranks: range, rank: int, store: dist.Store, device: torch.device, timeout_s: float) -> None:
        self.ranks = ranks
        self.rank = rank
        self.device = device
        self.timeout_s = timeout_s
        self._timeout = timedelta(seconds=timeout_s)
        # At an error or a timeout, torch would abort a healthy rank before its state is saved. A rank's watchdog
        # notices the stalled GPU instead. This overrides what torchrun sets.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        dist.init_process_group(
            "gloo", store=store, rank=ranks.index(rank), world_size=len(ranks), timeout=self._timeout
        )
        self._commands = self.host_group(ranks, no_timeout=True)  # The leader may take its time between two commands.
        self._replies = self.host_group(ranks)

    @property
    def root(self) -> int:
        return self.ranks[0]

    def host_group(self, members: Sequence[int], *, no_timeout: bool = False) -> dist.ProcessGroup:
        """Creates a gloo group for CPU tensors. A `no_timeout` one never times out."""
        timeout = _FOREVER if no_timeout else self._timeout
        return dist.new_group([self.ranks.index(member) for member in members], timeout, "gloo")

    def device_group(self, members: Sequence[int]) -> dist.ProcessGroup:
        """Creates and connects a group for tensors on the site's devices: NCCL on GPUs, gloo on CPUs."""
        backend, timeout = ("nccl", _FOREVER) if self.device.type == "cuda" else ("gloo", self._timeout)
        group = dist.new_group([self.ranks.index(member) for member in members], timeout, backend)
        if self.rank in members and len(members) > 1:
            # NCCL connects at the first use and blocks meanwhile, which in mid-step could deadlock.
            warm_up = torch.zeros(1, device=self.device)
            dist.all_reduce(warm_up, group=group)
            if len(members) == 2:
                for sender in 0, 1:  # It connects each direction separately.
                    post(dist.isend if dist.get_rank(group) == sender else dist.irecv, warm_up, group).wait()
        return group

    def all_reduce_min(self, numbers: Sequence[float]) -> list[float]:
        """All-reduces `numbers` to their elementwise minimum over the site."""
        lowest = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(lowest, dist.ReduceOp.MIN, self._replies)
        return lowest.tolist()

    def broadcast_command(self, command: Frame) -> None:
        """Sends a command from the root to all other ranks, which call `receive_command`."""
        for peer in range(1, len(self.ranks)):
            send_frame(command, self._commands, peer)

    def receive_command(self) -> Frame:
        return receive_frame(self._commands, peer=0)

    def fetch(self, frame: Frame, sender: int) -> Frame:
        """Sends the `frame` of `sender` to the root, which returns it. Every other rank gets its own back."""
        if self.rank == sender != self.root:
            send_frame(frame, self._replies, peer=0)
        elif self.rank == self.root != sender:
            return receive_frame(self._replies, self.ranks.index(sender))
        return frame

    def gather_rows(self, rows: Sequence[Any]) -> list[Any]:
        """Returns, at the root, the `rows` of all ranks in order. They are plain JSON."""
        frames = [self.fetch(Frame("rows", {"rows": list(rows)}), rank) for rank in self.ranks]
        return [row for frame in frames for row in frame.fields["rows"]]

    def barrier(self) -> None:
        dist.barrier(self._replies)

    def close(self) -> None:
        self.barrier()  # so that nobody hangs up on a rank that is still reading
        dist.destroy_process_group()
