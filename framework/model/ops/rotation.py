"""Applies rotary position embeddings (RoPE): it rotates pairs of a head's first channels, and keeps the rest."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.model.ops.function import Function
from framework.model.ops.fusion import fused


@dataclass(frozen=True)
class Angles:
    """RoPE's tables, tokens x 1 x head size. A channel becomes itself times `cos`, plus its partner times `sin`."""

    cos: Tensor
    sin: Tensor
    size: int
    """The number of channels that are rotated."""
    interleaved: bool
    """Whether a channel's partner is its neighbor, and not the channel at its place in the other half."""

    @classmethod
    def of(cls, radians: Tensor, head_size: int, interleaved: bool, gain: float = 1.0) -> "Angles":
        """Builds the tables from `radians`, which is tokens x pairs, and multiplies them by `gain`."""
        cos = radians.cos() * gain
        sin = radians.sin() * gain
        size = 2 * radians.shape[1]
        cos, sin = (torch.stack(pair, dim=2 if interleaved else 1).flatten(1) for pair in ((cos, cos), (-sin, sin)))
        rest = 0, head_size - size
        return cls(F.pad(cos, rest, value=1.0)[:, None], F.pad(sin, rest)[:, None], size, interleaved)

    @cached_property
    def inverse(self) -> "Angles":
        return replace(self, sin=-self.sin)

    @property
    def arguments(self) -> tuple[Tensor, Tensor, int, bool]:
        """The fields, as the arguments of a fused function."""
        return self.cos, self.sin, self.size, self.interleaved


Rotate = Callable[[Tensor, Angles], Tensor]
"""Rotates queries or keys, which are tokens x heads x head size."""


def reference(heads: Tensor, angles: Angles) -> Tensor:
    return _Rotation.run(heads, angles, _rotate_in_place)


def fast(heads: Tensor, angles: Angles) -> Tensor:
    return _Rotation.run(heads, angles, _rotate_fused)


class _Rotation(Function):
    """The rotation, whose backward pass is the inverse rotation, so that it saves no input."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, angles: Angles, rotate: Callable[..., Tensor]) -> Tensor:
        ctx.angles = angles
        ctx.rotate = rotate
        return rotate(heads, *angles.arguments)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.rotate(gradient, *ctx.angles.inverse.arguments), None, None


def _rotate_in_place(heads: Tensor, cos: Tensor, sin: Tensor, size: int, interleaved: bool) -> Tensor:
    sides = (slice(0, size, 2), slice(1, size, 2)) if interleaved else (slice(size // 2), slice(size // 2, size))
    rotated = heads * cos
    for own, partners in sides, sides[::-1]:
        rotated[..., own].addcmul_(heads[..., partners], sin[..., own])
    return rotated.to(heads.dtype)


def rotated(heads: Tensor, cos: Tensor, sin: Tensor, size: int, interleaved: bool) -> Tensor:
    """The rotation as a formula, for the compiler."""
    pairs = heads[..., :size].unflatten(2, (-1, 2) if interleaved else (2, -1))
    partners = F.pad(pairs.flip(3 if interleaved else 2).flatten(2), (0, heads.shape[2] - size))
    return (heads * cos + partners * sin).to(heads.dtype)


_rotate_fused = fused(rotated)
