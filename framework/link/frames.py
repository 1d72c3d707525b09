"""The format of everything that ranks and sites tell each other: a safetensors file with a JSON header."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from framework.errors import LinkError


@dataclass(frozen=True)
class Frame:
    kind: str
    fields: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def encode(self, **envelope: int) -> bytes:
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in self.tensors.items()}
        header = json.dumps({"kind": self.kind, "fields": self.fields, **envelope}, separators=(",", ":"))
        return safetensors.torch.save(tensors, metadata={"frame": header})


def decode(data: bytes) -> tuple[Frame, dict[str, int]]:
    """The frame, and the envelope that it was encoded with."""
    try:
        tensors = safetensors.torch.load(data)
        header_end = 8 + int.from_bytes(data[:8], "little")
        envelope = json.loads(json.loads(data[8:header_end])["__metadata__"]["frame"])
        kind, fields = envelope.pop("kind"), envelope.pop("fields")
    except (SafetensorError, ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise LinkError(f"A frame of {len(data)} bytes is malformed: {error!r}") from None
    if not (isinstance(kind, str) and isinstance(fields, dict) and all(type(n) is int for n in envelope.values())):
        raise LinkError(f"A frame of {len(data)} bytes has a malformed header.")
    return Frame(kind, fields, tensors), envelope


def as_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(data), np.uint8))


def as_bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()
