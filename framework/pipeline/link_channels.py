"""Channels that carry hidden states and gradients over the link. Other threads than the rank's encode and decode."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from framework.errors import LinkError
from framework.link.codecs import Codec
from framework.link.frames import Frame
from framework.link.gateway import Gateway, Lane
from framework.link.noise import Noise
from framework.link.relay import RelayedGateway
from framework.model.nn.context_parallel import ContextParallel
from framework.pipeline.channels import Arrival, Channel, Shape
from framework.schedules import Transfer
from framework.system.background import Background, returned
from framework.system.devices import to_device, to_host

Endpoint = Gateway | RelayedGateway
"""One end of the link: the site's gateway, or a relay to it."""


@dataclass(frozen=True)
class LinkEncoding:
    """How a rank encodes tensors for the link, and the device and dtype to which it decodes them."""

    device: torch.device
    dtype: torch.dtype
    codec: Codec
    noise: Noise

    @functools.cached_property
    def sender(self) -> Background:
        """The one thread that encodes, so that a codec sees the tensors in the order of the rank's actions."""
        return Background("link-sender", self.device)


class LinkChannel:
    """A channel between the sites. It checks each frame's header and shape against the transfer that it expects."""

    def __init__(self, endpoint: Endpoint, lane: Lane, replica: int, link_encoding: LinkEncoding) -> None:
        self._endpoint = endpoint
        self._lane = lane
        self._replica = replica
        self._encoding = link_encoding
        self._receiver = Background("link-receiver", link_encoding.device)

    def send(self, step: int, transfer: Transfer, tensor: Tensor) -> None:
        self._encoding.sender.submit(functools.partial(self._send, step, transfer, tensor))

    def receive(self, step: int, transfer: Transfer, shape: Shape) -> Arrival:
        outcome = self._receiver.submit(
            functools.partial(self._receive, step, transfer, shape), after_queued_work=False
        )

        def arrival() -> Tensor:
            tensor = returned(self._endpoint.wait_for(outcome, self._encoding.sender.check))
            if tensor.is_cuda:
                tensor.record_stream(torch.cuda.current_stream())  # Its memory is the receiver's stream's.
            return tensor

        return arrival

    def flush(self) -> None:
        returned(self._encoding.sender.submit(lambda: None, after_queued_work=False).get())

    def _send(self, step: int, transfer: Transfer, tensor: Tensor) -> None:
        encoding = self._encoding
        parts = {name: to_host(part) for name, part in encoding.codec.encode(encoding.noise.add_to(tensor)).items()}
        encoding.sender.stream.synchronize()
        self._endpoint.send(Frame(*self._header(step, transfer), parts), self._lane)

    def _receive(self, step: int, transfer: Transfer, shape: Shape) -> Tensor:
        frame = self._endpoint.receive(self._lane, no_timeout=True)
        encoding = self._encoding
        expected = self._header(step, transfer)
        if (frame.kind, frame.fields) != expected:
            raise LinkError(f"The link delivered {(frame.kind, frame.fields)!s:.200} in place of {expected}.")
        tensors = {name: to_device(sent, encoding.device) for name, sent in frame.tensors.items()}
        try:
            tensor = encoding.codec.decode(tensors, torch.empty(shape, dtype=encoding.dtype, device="meta"))
            if tensor.shape != shape:
                raise ValueError(f"its shape is {list(tensor.shape)} in place of {list(shape)}")
        except Exception as error:  # A user's codec may raise anything on unexpected input.
            raise LinkError(f"The frame {expected} cannot be decoded: {error}.") from error
        return tensor.to(encoding.dtype).contiguous().detach()

    def _header(self, step: int, transfer: Transfer) -> tuple[str, dict[str, Any]]:
        fields = {"step": step, "replica": self._replica, "microbatch": transfer.microbatch, "stage": transfer.target}
        return "gradient" if transfer.is_gradient else "hidden", fields


@dataclass
class SharedChannel(Channel):
    """Sends a tensor over the link once for all the cp x tp ranks of a replica. Only the first has the `channel`."""

    channel: LinkChannel | None
    cp: ContextParallel
    tp: dist.ProcessGroup
    encoding: LinkEncoding

    def _empty(self, rows: int, width: int) -> Tensor:
        return torch.empty(rows, width, dtype=self.encoding.dtype, device=self.encoding.device)

    def send(self, step: int, transfer: Transfer, shape: Shape, tensor: Tensor) -> None:
        whole = self.cp.gather(tensor, shape[0]) if self.tp.rank() == 0 else tensor
        if self.channel:
            self.channel.send(step, transfer, whole)

    def receive(self, step: int, transfer: Transfer, shape: Shape) -> Arrival:
        tokens, width = shape
        first = self.channel.receive(step, transfer, shape) if self.channel else None

        def arrival() -> Tensor:
            if self.tp.rank() == 0:
                tensor = self.cp.scatter(first() if first else self._empty(0, width), tokens)
            else:
                tensor = self._empty(self.cp.counts(tokens)[self.cp.rank], width)
            if self.tp.size() > 1:
                dist.broadcast(tensor, group=self.tp, group_src=0)
            return tensor

        return arrival

    def flush(self) -> None:
        if self.channel:
            self.channel.flush()
