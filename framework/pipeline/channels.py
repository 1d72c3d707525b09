"""The ways for a tensor to get from one stage to the next. A channel joins two ranks, in one direction."""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from framework.errors import LinkError
from framework.link.frames import Frame
from framework.link.gateway import Lane
from framework.schedules import Transfer

Arrival = Callable[[], Tensor]
"""Waits for a tensor whose receive has been posted. To be called once."""


class Channel(Protocol):
    """Both ends see the transfers in the same order. Neither `send` nor `receive` waits for the other end."""

    def send(self, step: int, transfer: Transfer, tensor: Tensor) -> None: ...

    def receive(self, step: int, transfer: Transfer, shape: tuple[int, ...]) -> Arrival: ...

    def flush(self) -> None:
        """Waits until everything that was sent may be let go of."""
        return


class LocalChannel(Channel):
    """Between two stages of one rank."""

    def __init__(self) -> None:
        self._tensors: dict[Transfer, Tensor] = {}

    def send(self, step: int, transfer: Transfer, tensor: Tensor) -> None:
        self._tensors[transfer] = tensor

    def receive(self, step: int, transfer: Transfer, shape: tuple[int, ...]) -> Arrival:
        return lambda: self._tensors.pop(transfer)


class PeerChannel(Channel):
    """Between two ranks of one site, which have `group` to themselves, since NCCL has no tags."""

    _SENDS_UNDER_WAY = 8

    def __init__(self, group: dist.ProcessGroup, device: torch.device, dtype: torch.dtype) -> None:
        self._group, self._device, self._dtype, self._peer = group, device, dtype, 1 - dist.get_rank(group)
        self._sends: deque[Any] = deque()

    def send(self, step: int, transfer: Transfer, tensor: Tensor) -> None:
        self._sends.append(dist.isend(tensor.contiguous(), group=self._group, group_dst=self._peer))
        if len(self._sends) > self._SENDS_UNDER_WAY:
            self._sends.popleft().wait()

    def receive(self, step: int, transfer: Transfer, shape: tuple[int, ...]) -> Arrival:
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        work: Any = dist.irecv(tensor, group=self._group, group_src=self._peer)

        def arrival() -> Tensor:
            work.wait()
            return tensor

        return arrival

    def flush(self) -> None:
        while self._sends:
            self._sends.popleft().wait()


class Endpoint(Protocol):
    """A gateway, or what stands in for one."""

    def send(self, frame: Frame, lane: Lane) -> None: ...

    def receive(self, lane: Lane) -> Frame: ...


class LinkChannel(Channel):
    """Between the sites. It holds each frame against the one that is due, and trusts nothing else in it."""

    def __init__(self, endpoint: Endpoint, lane: Lane, replica: int, device: torch.device, dtype: torch.dtype) -> None:
        self._endpoint, self._lane, self._replica, self._device, self._dtype = endpoint, lane, replica, device, dtype
        self._due: deque[tuple[int, Transfer, tuple[int, ...]]] = deque()
        self._arrived: dict[Transfer, Tensor] = {}

    def send(self, step: int, transfer: Transfer, tensor: Tensor) -> None:
        self._endpoint.send(self._frame(step, transfer, tensor), self._lane)

    def receive(self, step: int, transfer: Transfer, shape: tuple[int, ...]) -> Arrival:
        self._due.append((step, transfer, shape))

        def arrival() -> Tensor:
            while transfer not in self._arrived:
                self._take(*self._due.popleft())
            return self._arrived.pop(transfer).to(self._device)

        return arrival

    def _take(self, step: int, transfer: Transfer, shape: tuple[int, ...]) -> None:
        frame = self._endpoint.receive(self._lane)
        like = torch.empty(shape, dtype=self._dtype, device="meta")
        expected, found = _outline(self._frame(step, transfer, like)), _outline(frame)
        if found != expected:
            raise LinkError(f"The link brought {found!s:.300} in place of {expected}.")
        self._arrived[transfer] = frame.tensors["values"]

    def _frame(self, step: int, transfer: Transfer, tensor: Tensor) -> Frame:
        fields = {"step": step, "replica": self._replica, "microbatch": transfer.microbatch, "stage": transfer.target}
        return Frame("gradient" if transfer.is_gradient else "hidden", fields, {"values": tensor})


class SharedChannel(Channel):
    """Lets a tensor cross once for a whole tensor-parallel `group`, of which only the first rank has the `channel`."""

    def __init__(
        self, channel: Channel | None, group: dist.ProcessGroup, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._channel, self._group, self._device, self._dtype = channel, group, device, dtype

    def send(self, step: int, transfer: Transfer, tensor: Tensor) -> None:
        if self._channel:
            self._channel.send(step, transfer, tensor)

    def receive(self, step: int, transfer: Transfer, shape: tuple[int, ...]) -> Arrival:
        first = self._channel.receive(step, transfer, shape) if self._channel else None

        def arrival() -> Tensor:
            tensor = first() if first else torch.empty(shape, dtype=self._dtype, device=self._device)
            if self._group.size() > 1:
                dist.broadcast(tensor, group=self._group, group_src=0)
            return tensor

        return arrival


def _outline(frame: Frame) -> tuple[Any, ...]:
    return frame.kind, frame.fields, {name: (list(t.shape), t.dtype) for name, t in frame.tensors.items()}
