"""Fuses a small pure function into one or two kernels, with `torch.compile`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from framework.system.devices import autocast

P = ParamSpec("P")
R = TypeVar("R")

_RECOMPILE_LIMIT = 256
"""Each width and dtype compiles once. Beyond its limit, by default 8, torch would run the rest uncompiled."""
_OPTIONS: dict[str, Any] = {
    "compile_threads": 1,  # A pool of compiler processes takes longer to start than these kernels to compile.
    # Since torch 2.10 this fusion, which applies to the backward pass of a norm, is known to give wrong gradients.
    "triton.mix_order_reduction": False,
}


def fused(function: Callable[P, R]) -> Callable[P, R]:
    """Compiles `function` at its first call, for any number of rows: axis 0 of each argument that has several axes.

    The kernel is tuned for the rows of that call, and far more of them may take one kernel more, such as for indices
    of 64 bits. The function is not differentiated. Its callers have backward passes of their own.
    """

    @functools.cache
    def compiled() -> Callable[..., R]:
        return torch.compile(function, fullgraph=True, dynamic=False, options=_OPTIONS)

    @functools.wraps(function)
    def call(*arguments: Any) -> R:
        first = arguments[0]
        # Different strides, `requires_grad` or autocast, and fewer than two rows, would each cause a recompilation.
        plain: list[Any] = [arg.detach().contiguous() if isinstance(arg, Tensor) else arg for arg in arguments]
        with torch.no_grad(), autocast(first.device, None):
            if len(first) < 2 or first.is_meta:
                return function(*plain)  # type: ignore[call-arg]
            run = compiled()
            for argument in plain:
                if isinstance(argument, Tensor) and argument.ndim > 1:
                    torch._dynamo.mark_dynamic(argument, 0)
            torch._dynamo.config.recompile_limit = _RECOMPILE_LIMIT  # It may be thread-local, and CUDA runs two.
            return run(*plain)

    return call  # type: ignore[return-value]
