"""Fuses a small pure function into one or a few kernels, with Inductor, the compiler behind `torch.compile`.

`torch.compile` itself takes the host five times as long for each call, to check that its code still fits.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from framework.system.devices import autocast

P = ParamSpec("P")
R = TypeVar("R")

Signature = tuple[Any, ...]
"""A call's arguments, with each tensor as its dtype and shape."""

_OPTIONS: dict[str, Any] = {
    "compile_threads": 1,  # A pool of compiler processes takes longer to start than these kernels to compile.
    # Since torch 2.10 this fusion, which applies to the backward pass of a norm, is known to give wrong gradients.
    "triton.mix_order_reduction": False,
}
_is_compiling = False


@contextmanager
def compiling() -> Iterator[None]:
    """Lets fused functions compile for new dtypes, widths and constants. At other times, those run uncompiled.

    The kernel check turns it on, so a run uses no kernel that was not checked.
    """
    global _is_compiling
    before = _is_compiling
    _is_compiling = True
    try:
        yield
    finally:
        _is_compiling = before


def fused(function: Callable[P, R], reduces_rows: bool = False) -> Callable[P, R]:
    """Compiles `function` for any number of rows, which is axis 0 of each argument that has several axes.

    The function is not differentiated. Its callers have backward passes of their own. For one that `reduces_rows`,
    Inductor must time several block sizes, since by itself it would choose one that reads a single row at a time.
    """
    options = _OPTIONS | {"max_autotune_pointwise": reduces_rows}
    variants: dict[tuple[torch.device, Signature], list[_Kernel]] = {}

    @functools.lru_cache(maxsize=256)
    def kernel_for(device: torch.device, signature: Signature, is_compiling: bool) -> _Kernel | None:
        _, (rows, *_) = signature[0]
        variant = device, _with_rows(signature, None)
        if rows < 2 or not (is_compiling or variant in variants):  # Torch specializes for 0 and 1.
            return None
        kernel = next((kernel for kernel in variants.get(variant, ()) if kernel.takes(rows)), None)
        if kernel is None:
            kernel = _Kernel(function, signature, device, options)
            variants.setdefault(variant, []).append(kernel)
        return kernel

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        signature = tuple([(each.dtype, each.shape) if isinstance(each, Tensor) else each for each in arguments])
        device = arguments[0].device
        if kernel := kernel_for(device, signature, _is_compiling):
            tensors = [each.contiguous() for each in arguments if isinstance(each, Tensor)]
            results = kernel.run(arguments[0].shape[0], *tensors)
            return tuple(results) if kernel.returns_tuple else results[0]
        with torch.no_grad(), autocast(device, None):
            return function(*arguments)  # type: ignore[call-arg]

    return call  # type: ignore[return-value]


class _Kernel:
    """A function compiled for one signature, and tuned for its rows. `run` takes the rows and the tensors."""

    returns_tuple: bool

    def __init__(
        self, function: Callable[..., Any], signature: Signature, device: torch.device, options: dict[str, Any]
    ) -> None:
        import torch._inductor
        from torch._dynamo.source import ConstantSource
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.proxy_tensor import make_fx
        from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

        self._shapes = ShapeEnv()
        _, (hint, *_) = signature[0]
        symbol = self._shapes.create_symbol(hint, ConstantSource("rows"), DimDynamic.DYNAMIC)
        rows: Any = self._shapes.create_symintnode(symbol, hint=hint)
        with FakeTensorMode(shape_env=self._shapes):
            specs = filter(_is_tensor, _with_rows(signature, rows))
            examples: list[Any] = [torch.empty(shape, dtype=dtype, device=device) for dtype, shape in specs]

        # Inductor's cache on disk keeps its assumptions only about sizes that are arguments of their own.
        examples = [rows, *examples]

        def of_tensors(rows: int, *tensors: Tensor) -> tuple[Any, ...]:
            remaining = iter(tensors)
            results = function(*(next(remaining) if _is_tensor(each) else each for each in signature))
            self.returns_tuple = isinstance(results, tuple)
            return results if self.returns_tuple else (results,)

        with torch.no_grad(), autocast(device, None):
            graph = make_fx(of_tensors, tracing_mode="symbolic")(*examples)
            self.run: Callable[..., Any] = torch._inductor.compile(graph, examples, options)
        self._condition = self._shapes.produce_guards_expression([rows])

    def takes(self, rows: int) -> bool:
        """Whether the compiler's assumptions hold for so many rows, such as that 32 bits can index them."""
        return self._condition is None or self._shapes.evaluate_guards_expression(self._condition, [rows])


def _is_tensor(entry: Any) -> bool:
    return isinstance(entry, tuple)


def _with_rows(signature: Signature, rows: Any) -> Signature:
    def resized(dtype: torch.dtype, shape: Sequence[int]) -> tuple[torch.dtype, tuple[Any, ...]]:
        return dtype, (rows, *shape[1:]) if len(shape) > 1 else tuple(shape)

    return tuple(resized(*each) if _is_tensor(each) else each for each in signature)
