"""The codecs that compress hidden states and their gradients for the link."""

import abc
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.config.components import build
from framework.config.settings import RankSettings

_BLOCK = 64

AutoOption = Literal["none", "bf16", "int8", "int4"]


class Codec(abc.ABC):
    """Encodes tensors for the link. Each site builds its own. NaN and inf must survive, so a bad step is dropped."""

    @abc.abstractmethod
    def encode(self, tensor: Tensor) -> dict[str, Tensor]:
        """Returns the named tensors to send for `tensor`, which is tokens x width."""

    @abc.abstractmethod
    def decode(self, parts: Mapping[str, Tensor], like: Tensor) -> Tensor:
        """Rebuilds a tensor with the shape and dtype of `like`, a meta tensor. Raising rejects the frame."""


class Plain(Codec):
    def encode(self, tensor: Tensor) -> dict[str, Tensor]:
        return {"values": tensor}

    def decode(self, parts: Mapping[str, Tensor], like: Tensor) -> Tensor:
        return _part(parts, "values", like.shape, like.dtype)


class Bfloat16(Codec):
    def encode(self, tensor: Tensor) -> dict[str, Tensor]:
        return {"values": tensor.bfloat16()}

    def decode(self, parts: Mapping[str, Tensor], like: Tensor) -> Tensor:
        return _part(parts, "values", like.shape, torch.bfloat16).to(like.dtype)


@dataclass
class Rotated(Codec):
    """Quantizes to int8 or int4, with one bfloat16 scale for each group of values.

    A few channels of a trained model are thousands of times larger than the rest, and would leave those no levels.
    So each block of 64 values is first rotated by a Hadamard matrix, which spreads an outlier over all of it.
    A NaN or an infinity travels in its group's scale.
    """

    bits: Literal[4, 8]
    group_size: Literal[16, 32, 64]

    def encode(self, tensor: Tensor) -> dict[str, Tensor]:
        blocks = F.pad(tensor.float().flatten(), (0, -tensor.numel() % _BLOCK)).view(-1, _BLOCK)
        groups = (blocks @ _hadamard(tensor.device)).view(-1, self.group_size)
        middle = (2**self.bits - 1) / 2
        scales = (groups.abs().amax(dim=1, keepdim=True) / (middle + 0.5)).bfloat16()
        codes = (groups / scales + middle).nan_to_num_().round_().clamp_(0, 2 * middle).to(torch.uint8)
        return {"codes": codes if self.bits == 8 else codes[:, 0::2] << 4 | codes[:, 1::2], "scales": scales}

    def decode(self, parts: Mapping[str, Tensor], like: Tensor) -> Tensor:
        groups = math.ceil(like.numel() / _BLOCK) * _BLOCK // self.group_size
        codes = _part(parts, "codes", (groups, self.group_size * self.bits // 8), torch.uint8)
        if self.bits == 4:
            codes = torch.stack([codes >> 4, codes & 15], dim=2).flatten(1)
        values = (codes - (2**self.bits - 1) / 2) * _part(parts, "scales", (groups, 1), torch.bfloat16)
        blocks = values.view(-1, _BLOCK) @ _hadamard(codes.device)
        return blocks.flatten()[: like.numel()].view(like.shape).to(like.dtype)


class Auto(Codec):
    """Uses one of the other codecs. The leader chooses it at the start of a run, and tells all ranks."""

    OPTIONS: ClassVar[dict[AutoOption, Codec]] = {
        "none": Plain(),
        "bf16": Bfloat16(),
        "int8": Rotated(bits=8, group_size=64),
        "int4": Rotated(bits=4, group_size=32),
    }

    def __init__(self) -> None:
        self.chosen: AutoOption = "none"

    def encode(self, tensor: Tensor) -> dict[str, Tensor]:
        return self.OPTIONS[self.chosen].encode(tensor)

    def decode(self, parts: Mapping[str, Tensor], like: Tensor) -> Tensor:
        return self.OPTIONS[self.chosen].decode(parts, like)


def is_auto(settings: RankSettings) -> bool:
    return isinstance(build(Codec, settings.link.codec, "link.codec"), Auto)


def choose_codec(settings: RankSettings, width: int, seconds_per_byte: float, token_seconds: float) -> AutoOption:
    """Returns the most exact codec whose transfers take no longer than the busiest rank's `token_seconds`."""
    # Each token crosses the link twice in each direction.
    affordable_bytes = token_seconds / (2 * seconds_per_byte) if seconds_per_byte else math.inf
    sizes = {name: token_bytes(settings, width, name) for name in Auto.OPTIONS}
    return next((name for name, size in sizes.items() if size <= affordable_bytes), "int4")


def token_bytes(settings: RankSettings, width: int, chosen: AutoOption | None = None) -> float:
    """Returns the encoded size of one token's hidden state. Until `Auto` has `chosen`, it counts as the largest."""
    sample = torch.linspace(-1, 1, 64 * width).view(64, width).to(getattr(torch, settings.precision.param_dtype))
    codec = Auto.OPTIONS[chosen] if chosen else build(Codec, settings.link.codec, "link.codec")
    sizes: list[int] = [part.nbytes for part in codec.encode(sample).values()]
    return sum(sizes) / len(sample)


@functools.cache
def _hadamard(device: torch.device) -> Tensor:
    """Returns the normalized Hadamard matrix of one block, which is its own inverse."""
    two = torch.tensor([[1.0, 1.0], [1.0, -1.0]], device=device)
    return functools.reduce(torch.kron, [two] * (_BLOCK.bit_length() - 1)) / math.sqrt(_BLOCK)


def _part(parts: Mapping[str, Tensor], name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    found = {key: (list(part.shape), part.dtype) for key, part in parts.items()}
    if found.get(name) != (list(shape), dtype):
        raise ValueError(f"it has {found!s:.200} in place of {name} of {list(shape)} in {dtype}")
    return parts[name]
