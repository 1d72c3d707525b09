"""Muon for the matrices of the layers, and AdamW for the embeddings, the head, the norms and the biases."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.overrides import TorchFunctionMode

from framework.config.settings import Count, Decay
from framework.distributed.logical_matrices import map_shared


class Muon(torch.optim.AdamW):
    """Orthogonalizes each logical matrix's momentum with `torch.optim.Muon`. The momentum itself stays sharded."""

    def __init__(
        self,
        params: Any,
        momentum: Decay,
        nesterov: bool,
        ns_steps: Annotated[Count, Field(lt=100)],
        ns_dtype: Literal["float32", "bfloat16"],
        adjust_lr_fn: Literal["original", "match_rms_adamw"],
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        fused: bool,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, fused=fused)
        self._momentum = momentum
        self._nesterov = nesterov
        self._in_fp32 = ns_dtype == "float32"
        self._newton_schulz: dict[str, Any] = {"ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices = [weight for weight in group["params"] if hasattr(weight, "logical_matrices")]
            in_16_bits = any(weight.logical_matrices.compute_dtype.itemsize == 2 for weight in matrices)
            with _allowing_tf32() if in_16_bits else contextlib.nullcontext():
                for weight, update in map_shared(self._orthogonalized, matrices, self._with_momentum):
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=group["lr"])
                    weight.grad = None  # so that AdamW skips it
        super().step()

    def _with_momentum(self, weight: Any) -> Tensor:
        if not (state := self.state[weight]):  # AdamW expects a `step` in every state that it loads.
            state |= {"momentum_buffer": torch.zeros_like(weight), "step": 0}
        buffer = state["momentum_buffer"].lerp_(weight.grad, 1 - self._momentum)
        return weight.grad.lerp(buffer, self._momentum) if self._nesterov else buffer

    def _orthogonalized(self, direction: Tensor) -> Tensor:
        """The step that PyTorch's Muon takes from zero against `direction`, at a learning rate of 1."""
        step = torch.zeros_like(direction)
        step.grad = direction
        with _StayInFloat32() if self._in_fp32 else contextlib.nullcontext():
            torch.optim.Muon([step], lr=1, weight_decay=0, momentum=0, nesterov=False, **self._newton_schulz).step()
        return step


@contextlib.contextmanager
def _allowing_tf32() -> Iterator[None]:
    """Lets a GPU's tensor cores multiply in fp32. They round less than the 16 bits that the gradients came from."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before


class _StayInFloat32(TorchFunctionMode):
    """Skips the cast to bfloat16, whose rounding turns another order of summation into another update."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is Tensor.bfloat16 else func(*args, **(kwargs or {}))
