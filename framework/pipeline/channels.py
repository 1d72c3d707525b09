"""The ways for a tensor to get from one stage to the next. A channel joins two ranks, in one direction."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from framework.distributed.site import post
from framework.errors import LinkError
from framework.link.codecs import Codec
from framework.link.frames import Frame
from framework.link.gateway import Lane
from framework.link.noise import Noise
from framework.schedules import Transfer
from framework.system.devices import to_device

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
        self._group, self._device, self._dtype = group, device, dtype
        self._sends: deque[Any] = deque()

    def send(self, step: int, transfer: Transfer, tensor: Tensor) -> None:
        self._sends.append(post(dist.isend, tensor.contiguous(), self._group))
        if len(self._sends) > self._SENDS_UNDER_WAY:
            self._sends.popleft().wait()

    def receive(self, step: int, transfer: Transfer, shape: tuple[int, ...]) -> Arrival:
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        work = post(dist.irecv, tensor, self._group)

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


@dataclass(frozen=True)
class LinkEncoding:
    """What happens to a tensor on its way over the link."""

    device: torch.device
    dtype: torch.dtype
    codec: Codec
    noise: Noise


class LinkChannel(Channel):
    """Between the sites. It holds each frame against the one that is due, and trusts nothing else in it."""

    def __init__(self, endpoint: Endpoint, lane: Lane, replica: int, link_encoding: LinkEncoding) -> None:
        self._endpoint, self._lane, self._replica, self._link_encoding = endpoint, lane, replica, link_encoding
        self._due: deque[tuple[int, Transfer, tuple[int, ...]]] = deque()
        self._arrived: dict[Transfer, Tensor] = {}

    def send(self, step: int, transfer: Transfer, tensor: Tensor) -> None:
        parts = self._link_encoding.codec.encode(self._link_encoding.noise.add_to(tensor))
        self._endpoint.send(Frame(*self._heading(step, transfer), parts), self._lane)

    def receive(self, step: int, transfer: Transfer, shape: tuple[int, ...]) -> Arrival:
        self._due.append((step, transfer, shape))

        def arrival() -> Tensor:
            while transfer not in self._arrived:
                self._take(*self._due.popleft())
            return self._arrived.pop(transfer)

        return arrival

    def _take(self, step: int, transfer: Transfer, shape: tuple[int, ...]) -> None:
        frame, due, link_encoding = (
            self._endpoint.receive(self._lane),
            self._heading(step, transfer),
            self._link_encoding,
        )
        if (frame.kind, frame.fields) != due:
            raise LinkError(f"The link brought {(frame.kind, frame.fields)!s:.200} in place of {due}.")
        parts = {name: to_device(part, link_encoding.device) for name, part in frame.tensors.items()}
        try:
            tensor = link_encoding.codec.decode(parts, torch.empty(shape, dtype=link_encoding.dtype, device="meta"))
            if tensor.shape != shape:
                raise ValueError(f"it comes to {list(tensor.shape)} in place of {list(shape)}")
        except Exception as error:  # A user's codec may raise anything at what it did not expect.
            raise LinkError(f"The frame {due} cannot be decoded: {error}.") from error
        self._arrived[transfer] = tensor.to(link_encoding.dtype).contiguous()

    def _heading(self, step: int, transfer: Transfer) -> tuple[str, dict[str, Any]]:
        fields = {"step": step, "replica": self._replica, "microbatch": transfer.microbatch, "stage": transfer.target}
        return "gradient" if transfer.is_gradient else "hidden", fields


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
