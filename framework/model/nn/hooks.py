"""The hooks through which data parallelism follows a module's passes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class PassHooks:
    """Is called around each pass of a layer or an embedding. Recomputation is part of the backward pass."""

    follows_backward = False
    """Whether its two hooks of the backward pass do anything, for which each takes a node in the graph."""

    def before_forward(self) -> None: ...

    def after_forward(self) -> None: ...

    def before_backward(self) -> None: ...

    def after_backward(self) -> None:
        """Its weight gradients are done by now, unless they wait in the `GradientQueue`."""


def on_backward(tensor: Tensor, hook: Callable[[], None]) -> Tensor:
    """Returns `tensor`, and calls `hook` when the backward pass has done all that was computed after this call."""
    return _OnBackward.apply(tensor, hook)


class _OnBackward(torch.autograd.Function):
    """Autograd runs the newest node first, which is the order that `on_backward` promises. A tensor's hook has none."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, hook: Callable[[], None]) -> Tensor:
        ctx.hook = hook
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.hook()
        return gradient, None
