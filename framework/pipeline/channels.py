"""Channels that carry hidden states and gradients between stages: within a rank, by p2p, or over the link."""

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
"""A posted receive. Calling it, once, waits for the tensor."""


class Channel(Protocol):
    """Carries tensors one way between two ranks, which see the same order. `send` and `receive` do not block."""

    def send(self, step: int, transfer: Transfer, tensor: Tensor) -> None: ...

    def receive(self, step: int, transfer: Transfer, shape: tuple[int, ...]) -> Arrival: ...

    def flush(self) -> None:
        """Waits until the buffers of all sent tensors may be freed."""
        return


class LocalChannel(Channel):
    """A channel between two stages of one rank."""

    def __init__(self) -> None:
        self._tensors: dict[Transfer, Tensor] = {}

    def send(self, step: int, transfer: Transfer, tensor: Tensor) -> None:
        self._tensors[transfer] = tensor

    def receive(self, step: int, transfer: Transfer, shape: tuple[int, ...]) -> Arrival:
        return lambda: self._tensors.pop(transfer)


class PeerChannel(Channel):
    """A p2p channel between two ranks of a site. It needs a `group` of its own, since NCCL has no tags."""

    _MAX_PENDING_SENDS = 8

    def __init__(self, group: dist.ProcessGroup, device: torch.device, dtype: torch.dtype) -> None:
        self._group, self._device, self._dtype = group, device, dtype
        self._sends: deque[Any] = deque()

    def send(self, step: int, transfer: Transfer, tensor: Tensor) -> None:
        self._sends.append(post(dist.isend, tensor.contiguous(), self._group))
        if len(self._sends) > self._MAX_PENDING_SENDS:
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
    """One end of the link: the site's gateway, or a relay to it."""

    def send(self, frame: Frame, lane: Lane) -> None: ...

    def receive(self, lane: Lane) -> Frame: ...


@dataclass(frozen=True)
class LinkEncoding:
    """How tensors are encoded for the link, and the device and dtype to which they are decoded."""

    device: torch.device
    dtype: torch.dtype
    codec: Codec
    noise: Noise


class LinkChannel(Channel):
    """A channel between the sites. It checks each frame's header and shape against the transfer that it expects."""

    def __init__(self, endpoint: Endpoint, lane: Lane, replica: int, link_encoding: LinkEncoding) -> None:
        self._endpoint, self._lane, self._replica, self._encoding = endpoint, lane, replica, link_encoding
        self._expected: deque[tuple[int, Transfer, tuple[int, ...]]] = deque()
        self._arrived: dict[Transfer, Tensor] = {}

    def send(self, step: int, transfer: Transfer, tensor: Tensor) -> None:
        tensors = self._encoding.codec.encode(self._encoding.noise.add_to(tensor))
        self._endpoint.send(Frame(*self._header(step, transfer), tensors), self._lane)

    def receive(self, step: int, transfer: Transfer, shape: tuple[int, ...]) -> Arrival:
        self._expected.append((step, transfer, shape))

        def arrival() -> Tensor:
            while transfer not in self._arrived:
                self._receive_frame(*self._expected.popleft())
            return self._arrived.pop(transfer)

        return arrival

    def _receive_frame(self, step: int, transfer: Transfer, shape: tuple[int, ...]) -> None:
        frame, expected, encoding = self._endpoint.receive(self._lane), self._header(step, transfer), self._encoding
        if (frame.kind, frame.fields) != expected:
            raise LinkError(f"The link delivered {(frame.kind, frame.fields)!s:.200} in place of {expected}.")
        tensors = {name: to_device(sent, encoding.device) for name, sent in frame.tensors.items()}
        try:
            tensor = encoding.codec.decode(tensors, torch.empty(shape, dtype=encoding.dtype, device="meta"))
            if tensor.shape != shape:
                raise ValueError(f"its shape is {list(tensor.shape)} in place of {list(shape)}")
        except Exception as error:  # A user's codec may raise anything on unexpected input.
            raise LinkError(f"The frame {expected} cannot be decoded: {error}.") from error
        self._arrived[transfer] = tensor.to(encoding.dtype).contiguous()

    def _header(self, step: int, transfer: Transfer) -> tuple[str, dict[str, Any]]:
        fields = {"step": step, "replica": self._replica, "microbatch": transfer.microbatch, "stage": transfer.target}
        return "gradient" if transfer.is_gradient else "hidden", fields


class SharedChannel(Channel):
    """Sends a tensor once for a tensor-parallel `group`. The first rank has the `channel`, and broadcasts."""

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
