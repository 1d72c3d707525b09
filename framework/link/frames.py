"""The format of everything that ranks and sites tell each other: a safetensors file with a JSON header."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.torch
import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed import ProcessGroup

from framework.errors import LinkError

_HEADER_BYTES = 8 << 20


@dataclass(frozen=True)
class Frame:
    """One message: a kind, fields that are plain JSON, and named tensors."""

    kind: str
    fields: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def encode(self, **envelope: int) -> bytes:
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in self.tensors.items()}
        header = json.dumps({"kind": self.kind, "fields": self.fields, **envelope}, separators=(",", ":"))
        return safetensors.torch.save(tensors, metadata={"frame": header})


def decode(data: bytes) -> tuple[Frame, dict[str, int]]:
    """Parses a frame, and returns it with the envelope that it was encoded with."""
    try:
        if (header_end := 8 + int.from_bytes(data[:8], "little")) > _HEADER_BYTES:
            raise ValueError("the header is too long")  # Parsed, JSON takes many times its size.
        tensors = safetensors.torch.load(data)
        envelope = json.loads(json.loads(data[8:header_end])["__metadata__"]["frame"])
        kind, fields = envelope.pop("kind"), envelope.pop("fields")
    except (SafetensorError, ValueError, KeyError, TypeError, AttributeError, RuntimeError, OverflowError) as error:
        raise LinkError(f"A frame of {len(data)} bytes is malformed: {error!r:.200}") from None
    if not (isinstance(kind, str) and isinstance(fields, dict) and all(type(n) is int for n in envelope.values())):
        raise LinkError(f"A frame of {len(data)} bytes has a malformed header.")
    return Frame(kind, fields, tensors), envelope


def send_frame(frame: Frame, group: ProcessGroup, peer: int) -> None:
    """Sends a frame to the rank `peer` of a gloo group, and blocks until it is received."""
    data = as_tensor(frame.encode())
    for tensor in torch.tensor([len(data)]), data:
        torch.distributed.send(tensor, group=group, group_dst=peer)


def receive_frame(group: ProcessGroup, peer: int) -> Frame:
    size = torch.empty(1, dtype=torch.int64)
    torch.distributed.recv(size, group=group, group_src=peer)
    data = bytearray(int(size))
    torch.distributed.recv(torch.frombuffer(data, dtype=torch.uint8), group=group, group_src=peer)
    return decode(bytes(data))[0]


def validated(annotation: Any, value: Any, what: str) -> Any:
    """Converts a value from the other site to its annotated type, or raises `LinkError`."""
    try:
        return _adapter(annotation).validate_python(value)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise LinkError(f"{what} is malformed: {first['msg']}, at {list(first['loc'])!s:.100}.") from None


_adapter = functools.cache(TypeAdapter)


def as_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(data), np.uint8))


def as_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    if "bytes" not in tensors or tensors["bytes"].dtype != torch.uint8:
        raise LinkError("A chunk of a checkpoint is malformed: it holds no bytes.")
    return tensors["bytes"].numpy().tobytes()
