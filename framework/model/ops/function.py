"""An autograd function that skips autograd's overhead when gradients are off, as in generation or a recomputation."""

from typing import Any

import torch


class _NoContext:
    def save_for_backward(self, *tensors: Any) -> None: ...


class Function(torch.autograd.Function):
    """Call `run` in place of `apply`."""

    @classmethod
    def run(cls, *arguments: Any) -> Any:
        return cls.apply(*arguments) if torch.is_grad_enabled() else cls.forward(_NoContext(), *arguments)
