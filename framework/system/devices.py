"""Helpers that hide the differences between a GPU and a CPU: copies, synchronization, autocast and memory."""

import contextlib
import socket
import time
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor


def to_device(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Copies host data to `device` without the synchronization of a plain `to`."""
    tensor = torch.as_tensor(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def synchronize(device: torch.device, poll_s: float = 1e-4) -> None:
    """Waits for the work that is queued on the device's default stream.

    It polls, because under NCCL the wait for a dead peer never ends. Blocked inside CUDA, this thread would take no
    signal, and could keep others from copying the state out.
    """
    if device.type == "cuda":
        event = torch.cuda.default_stream(device).record_event()
        while not event.query():
            time.sleep(poll_s)


def to_host(tensor: Tensor) -> Tensor:
    """Starts to copy a tensor into pinned memory. It is there once the current stream has been synchronized."""
    return tensor.to("cpu", non_blocking=True)


class SideStream:
    """A second CUDA stream: for copies beside the default one's work, or while that is stuck with a dead peer."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def mark(self) -> Any:
        """Returns an event for all the work that the default stream has so far."""
        return torch.cuda.default_stream(self._stream.device).record_event() if self._stream else None

    def wait_for(self, mark: Any) -> None:
        if self._stream and mark:
            self._stream.wait_event(mark)

    def catch_up(self) -> None:
        """Makes this stream wait for all work that is queued so far, and for nothing later."""
        self.wait_for(self.mark())

    def synchronize(self) -> None:
        """Waits for this stream's work, without spinning."""
        if self._stream:
            self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()

    def current(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """Returns `torch.autocast`, turned off for fp32 and for `None`."""
    return (
        torch.autocast(device.type, enabled=False)
        if dtype in (None, torch.float32)
        else torch.autocast(device.type, dtype)
    )


def is_gpu_with_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def gpu_bytes(device: torch.device) -> int:
    """Returns the size of a GPU's memory, or 0 for any other device."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def memory_id(device: torch.device) -> str:
    """Returns an id that is equal for the ranks that allocate from the same memory."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else socket.gethostname()


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
