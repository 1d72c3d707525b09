"""The format of everything that ranks and sites tell each other: a safetensors file with a JSON header.

The safetensors library would copy each tensor twice on either side, so the header is written and read here.
"""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor
from torch.distributed import ProcessGroup

from framework.errors import LinkError

_MAX_HEADER_BYTES = 8 << 20
_ALIGNMENT = 64
_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "C64": torch.cfloat},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz, "BOOL": torch.bool},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class Frame:
    """One message: a kind, fields that are plain JSON, and named tensors."""

    kind: str
    fields: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def encode(self, **envelope: int) -> list[memoryview]:
        """Returns the file in pieces: its header, and the memory of each tensor, which must not change until sent."""
        frame = json.dumps({"kind": self.kind, "fields": self.fields, **envelope}, separators=(",", ":"))
        header: dict[str, Any] = {"__metadata__": {"frame": frame}}
        pieces = []
        end = 0
        for name, tensor in sorted(self.tensors.items(), key=lambda named: -named[1].itemsize):  # All stay aligned.
            if tensor.numel():
                pieces.append(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            offsets = [end, end + tensor.nbytes]
            end += tensor.nbytes
            header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % (_ALIGNMENT if pieces else 8))  # Pads it, so that the tensors are aligned.
        return [memoryview(len(text).to_bytes(8, "little") + text), *pieces]


def decode(data: Tensor) -> tuple[Frame, dict[str, int]]:
    """Parses a frame's bytes, of which its tensors are views. Also returns the envelope that it was encoded with."""
    try:
        if (start := 8 + int.from_bytes(data[:8].numpy(), "little")) > _MAX_HEADER_BYTES:
            raise ValueError("the header is too long")  # Parsed, JSON takes many times its size.
        header = json.loads(data[8:start].numpy().tobytes())
        envelope = json.loads(header.pop("__metadata__")["frame"])
        frame = Frame(envelope.pop("kind"), envelope.pop("fields"))
        end = 0
        for name, entry in sorted(header.items(), key=lambda named: named[1]["data_offsets"]):
            like = torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="meta")
            if entry["data_offsets"] != [end, end + like.nbytes]:
                raise ValueError("the tensors do not follow each other")
            if like.numel():
                frame.tensors[name] = data[start + end : start + end + like.nbytes].view(like.dtype).view(like.shape)
            else:
                frame.tensors[name] = torch.empty_like(like, device="cpu")
            end += like.nbytes
        if start + end != len(data):
            raise ValueError("the tensors do not end with the frame")
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError, OverflowError) as error:
        raise LinkError(f"A frame of {len(data)} bytes is malformed: {error!r:.200}") from None
    if (type(frame.kind), type(frame.fields)) != (str, dict) or any(type(n) is not int for n in envelope.values()):
        raise LinkError(f"A frame of {len(data)} bytes has a malformed header.")
    return frame, envelope


def send_frame(frame: Frame, group: ProcessGroup, peer: int) -> None:
    """Sends a frame to the rank `peer` of a gloo group, and blocks until it is received."""
    data = torch.from_numpy(np.concatenate(frame.encode()))
    for tensor in torch.tensor([len(data)]), data:
        torch.distributed.send(tensor, group=group, group_dst=peer)


def receive_frame(group: ProcessGroup, peer: int) -> Frame:
    size = torch.empty(1, dtype=torch.int64)
    torch.distributed.recv(size, group=group, group_src=peer)
    data = torch.empty(int(size), dtype=torch.uint8)
    torch.distributed.recv(data, group=group, group_src=peer)
    return decode(data)[0]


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
