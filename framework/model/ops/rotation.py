"""The rotation of rotary positions. It turns pairs of a head's first channels, and leaves the others alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.model.ops.fusion import fused


@dataclass(frozen=True)
class Angles:
    """A channel becomes itself times `cos`, plus its partner times `sin`. Both are tokens x 1 x head size."""

    cos: Tensor
    sin: Tensor
    size: int
    """So many channels are rotated."""
    interleaved: bool
    """Whether a channel's partner is its neighbour, and not the channel at its place in the other half."""

    @classmethod
    def of(cls, radians: Tensor, head_size: int, interleaved: bool, gain: float = 1.0) -> "Angles":
        """`radians` is tokens x pairs."""
        cos, sin, size = radians.cos() * gain, radians.sin() * gain, 2 * radians.shape[1]
        cos, sin = (torch.stack(pair, dim=2 if interleaved else 1).flatten(1) for pair in ((cos, cos), (-sin, sin)))
        rest = 0, head_size - size
        return cls(F.pad(cos, rest, value=1.0)[:, None], F.pad(sin, rest)[:, None], size, interleaved)

    @cached_property
    def inverse(self) -> "Angles":
        return replace(self, sin=-self.sin)


Rotate = Callable[[Tensor, Angles], Tensor]
"""Takes queries or keys, which are tokens x heads x head size."""


def reference(heads: Tensor, angles: Angles) -> Tensor:
    return _Rotation.apply(heads, angles, _turn_in_place)


def fast(heads: Tensor, angles: Angles) -> Tensor:
    return _Rotation.apply(heads, angles, _turn_fused)


class _Rotation(torch.autograd.Function):
    """The gradient is turned back, so no input is kept."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, angles: Angles, turn: Callable[..., Tensor]) -> Tensor:
        ctx.angles, ctx.turn = angles, turn
        return turn(heads, angles.cos, angles.sin, angles.size, angles.interleaved)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        angles = ctx.angles.inverse
        return ctx.turn(gradient, angles.cos, angles.sin, angles.size, angles.interleaved), None, None


def _turn_in_place(heads: Tensor, cos: Tensor, sin: Tensor, size: int, interleaved: bool) -> Tensor:
    sides = (slice(0, size, 2), slice(1, size, 2)) if interleaved else (slice(size // 2), slice(size // 2, size))
    turned = heads * cos
    for own, partners in sides, sides[::-1]:
        turned[..., own].addcmul_(heads[..., partners], sin[..., own])
    return turned.to(heads.dtype)


@fused
def _turn_fused(heads: Tensor, cos: Tensor, sin: Tensor, size: int, interleaved: bool) -> Tensor:
    pairs = heads[..., :size].unflatten(2, (-1, 2) if interleaved else (2, -1))
    partners = F.pad(pairs.flip(3 if interleaved else 2).flatten(2), (0, heads.shape[2] - size))
    return (heads * cos + partners * sin).to(heads.dtype)
