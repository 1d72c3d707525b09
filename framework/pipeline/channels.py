"""Channels that carry hidden states and gradients between stages: within a rank, or by p2p within a site."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from framework.distributed.site import post
from framework.model.nn.context_parallel import ContextParallel
from framework.schedules import Transfer

Shape = tuple[int, int]
"""That of a whole microbatch's hidden states. Under context parallelism, a rank sends and receives its own rows."""
Arrival = Callable[[], Tensor]
"""A posted receive. Calling it, once, waits for the tensor."""
_MAX_PENDING_SENDS = 8


class Channel(Protocol):
    """Carries tensors one way between two ranks, which see the same order. `send` and `receive` do not block."""

    def send(self, step: int, transfer: Transfer, shape: Shape, tensor: Tensor) -> None: ...

    def receive(self, step: int, transfer: Transfer, shape: Shape) -> Arrival: ...

    def flush(self) -> None:
        """Waits until the buffers of all sent tensors may be freed."""
        return


class LocalChannel(Channel):
    """A channel between two stages of one rank."""

    def __init__(self) -> None:
        self._tensors: dict[Transfer, Tensor] = {}

    def send(self, step: int, transfer: Transfer, shape: Shape, tensor: Tensor) -> None:
        self._tensors[transfer] = tensor

    def receive(self, step: int, transfer: Transfer, shape: Shape) -> Arrival:
        return lambda: self._tensors.pop(transfer)


@dataclass
class PeerChannel(Channel):
    """A p2p channel between two ranks of a site. It needs a `group` of its own, since NCCL has no tags."""

    group: dist.ProcessGroup
    cp: ContextParallel
    device: torch.device
    dtype: torch.dtype
    _sends: deque[Any] = field(default_factory=deque)

    def send(self, step: int, transfer: Transfer, shape: Shape, tensor: Tensor) -> None:
        self._sends.append(post(dist.isend, tensor.contiguous(), self.group))
        if len(self._sends) > _MAX_PENDING_SENDS:
            self._sends.popleft().wait()

    def receive(self, step: int, transfer: Transfer, shape: Shape) -> Arrival:
        tensor = torch.empty(self.cp.counts(shape[0])[self.cp.rank], shape[1], dtype=self.dtype, device=self.device)
        work = post(dist.irecv, tensor, self.group)

        def arrival() -> Tensor:
            work.wait()
            return tensor

        return arrival

    def flush(self) -> None:
        while self._sends:
            self._sends.popleft().wait()
