"""Splits the output of `linear_qkv` into queries, keys and values, and normalizes and rotates the first two.

That output is tokens x query groups x heads x head size. A group has its query heads, then a key and then a value.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from framework.model.ops import norm, rotation
from framework.model.ops.function import Function
from framework.model.ops.fusion import fused
from framework.model.ops.rotation import Angles, rotated


class HeadNorms(NamedTuple):
    """The RMSNorms of each query head and of each key head."""

    query_gain: Tensor
    key_gain: Tensor
    eps: float


SplitQkv = Callable[[Tensor, HeadNorms | None, Angles], tuple[Tensor, Tensor, Tensor]]
"""Returns the three as tokens x heads x head size."""


def reference(qkv: Tensor, norms: HeadNorms | None, angles: Angles) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = _split(qkv)
    if norms:
        query = norm.reference(query, norms.query_gain, norms.eps, qkv.dtype)
        key = norm.reference(key, norms.key_gain, norms.eps, qkv.dtype)
    # As a view, the values would keep the queries and keys from before their rotation.
    return rotation.reference(query, angles), rotation.reference(key, angles), value.contiguous()


def fast(qkv: Tensor, norms: HeadNorms | None, angles: Angles) -> tuple[Tensor, Tensor, Tensor]:
    return _FusedSplit.run(qkv, angles, *(norms or (None, None, None)))


def _split(qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = qkv.split([qkv.shape[2] - 2, 1, 1], dim=2)
    return query.flatten(1, 2), key.squeeze(2), value.squeeze(2)


class _FusedSplit(Function):
    """Only the norms' backward pass needs `qkv`. If that keeps it, the values are a view of it, else a copy."""

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, angles: Angles, query_gain: Tensor | None, key_gain: Tensor | None, eps: float | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.angles = angles
        ctx.eps = eps
        if eps is None:
            return _forward(qkv, *angles.arguments)
        ctx.save_for_backward(qkv, query_gain, key_gain)
        return *_forward_with_norms(qkv, query_gain, key_gain, eps, *angles.arguments), qkv[:, :, -1]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inverse = ctx.angles.inverse.arguments
        if ctx.eps is None:
            return _backward(*gradients, *inverse), None, None, None, None
        gains_learn = ctx.needs_input_grad[2] or ctx.needs_input_grad[3]
        arguments: list[Any] = [*gradients, *ctx.saved_tensors, ctx.eps, gains_learn, *inverse]
        for_qkv, *for_gains = _backward_with_norms(*arguments)
        return for_qkv, None, *for_gains, None


def _joined(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The inverse of `_split`, in the dtype of the values."""
    parts = query.unflatten(1, (key.shape[1], -1)), key[:, :, None], value[:, :, None]
    return torch.cat([part.to(value.dtype) for part in parts], dim=2)


@fused
def _forward(qkv: Tensor, *angles: Any) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = _split(qkv)
    return rotated(query, *angles), rotated(key, *angles), value.clone(memory_format=torch.contiguous_format)


@fused
def _backward(for_query: Tensor, for_key: Tensor, for_value: Tensor, *inverse: Any) -> Tensor:
    return _joined(rotated(for_query, *inverse), rotated(for_key, *inverse), for_value)


@fused
def _forward_with_norms(qkv: Tensor, query_gain: Any, key_gain: Any, eps: float, *angles: Any) -> tuple[Tensor, Tensor]:
    def prepared(heads: Tensor, gain: Tensor) -> Tensor:
        return rotated(heads * norm.inverse_rms(heads, eps) * gain, *angles).to(qkv.dtype)

    query, key, _ = _split(qkv)
    return prepared(query, query_gain), prepared(key, key_gain)


@functools.partial(fused, reduces_rows=True)
def _backward_with_norms(
    for_query: Tensor,
    for_key: Tensor,
    for_value: Tensor,
    qkv: Tensor,
    query_gain: Tensor,
    key_gain: Tensor,
    eps: float,
    gains_learn: bool,
    *inverse: Any,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    def through_norm(gradient: Tensor, heads: Tensor, gain: Tensor) -> tuple[Tensor, Tensor | None]:
        unrotated = rotated(gradient.float(), *inverse)
        return norm.gradients(unrotated, heads, gain, norm.inverse_rms(heads, eps), gains_learn)

    query, key, _ = _split(qkv)
    for_query, for_query_gain = through_norm(for_query, query, query_gain)
    for_key, for_key_gain = through_norm(for_key, key, key_gain)
    return _joined(for_query, for_key, for_value), for_query_gain, for_key_gain
