"""The ranks that share one `torch.distributed` world."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from framework.link.frames import Frame, receive_frame, send_frame

_FOREVER = timedelta(days=365)


class Site:
    """Ranks go by their number in the whole run. The site's first one is its root.

    Every rank of the site must create the site, and each of its groups, in the same order.
    """

    def __init__(self, ranks: range, rank: int, store: dist.Store, device: torch.device, timeout_s: float) -> None:
        self.ranks, self.rank, self.device = ranks, rank, device
        self._timeout = timedelta(seconds=timeout_s)
        dist.init_process_group(
            "gloo", store=store, rank=ranks.index(rank), world_size=len(ranks), timeout=self._timeout
        )
        self._commands = self.host_group(ranks, patient=True)  # The leader may take its time between two.
        self._replies = self.host_group(ranks)

    @property
    def root(self) -> int:
        return self.ranks[0]

    def host_group(self, members: Sequence[int], *, patient: bool = False) -> dist.ProcessGroup:
        """For tensors on the CPU."""
        timeout = _FOREVER if patient else self._timeout
        return dist.new_group([self.ranks.index(member) for member in members], timeout, "gloo")

    def device_group(self, members: Sequence[int]) -> dist.ProcessGroup:
        """For tensors on this site's kind of device."""
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        group = dist.new_group([self.ranks.index(member) for member in members], self._timeout, backend)
        if self.rank in members and len(members) > 1:
            # NCCL connects at the first use and blocks meanwhile, which in mid-step could deadlock.
            greeting, side = torch.zeros(1, device=self.device), dist.get_rank(group)
            dist.all_reduce(greeting, group=group)
            if side == 0:
                dist.send(greeting, group=group, group_dst=1)
            elif side == 1:
                dist.recv(greeting, group=group, group_src=0)
        return group

    def announce(self, command: Frame) -> None:
        """From the root to all other ranks, which `listen`."""
        for peer in range(1, len(self.ranks)):
            send_frame(command, self._commands, peer)

    def listen(self) -> Frame:
        return receive_frame(self._commands, peer=0)

    def gather(self, numbers: Tensor) -> list[list[float]]:
        """Each rank's vector, at the root. The others get nothing."""
        rows = [torch.empty_like(numbers) for _ in self.ranks] if self.rank == self.root else None
        dist.gather(numbers, rows, group=self._replies, group_dst=0)
        return [row.tolist() for row in rows or ()]

    def fetch(self, frame: Frame, sender: int) -> Frame:
        """At the root, the `frame` of `sender`. Every other rank gets its own back."""
        if self.rank == sender != self.root:
            send_frame(frame, self._replies, peer=0)
        elif self.rank == self.root != sender:
            return receive_frame(self._replies, self.ranks.index(sender))
        return frame

    def collect(self, rows: Sequence[Any]) -> Frame:
        """At the root, a report with the `rows` of all ranks."""
        frames = [self.fetch(Frame("report", {"rows": list(rows)}), rank) for rank in self.ranks]
        return Frame("report", {"rows": [row for frame in frames for row in frame.fields["rows"]]})

    def wait_for_all(self) -> None:
        dist.barrier(self._replies)

    def close(self) -> None:
        self.wait_for_all()  # so that nobody hangs up on a rank that is still reading
        dist.destroy_process_group()
