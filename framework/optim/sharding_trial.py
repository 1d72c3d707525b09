"""Measures whether an optimizer learns the same from toy weights when each rank has only its shard of them."""

import itertools
import traceback
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from framework.config.settings import Component
from framework.distributed.logical_matrices import LogicalMatrices
from framework.model.spec.parameter_index import ParameterSpec
from framework.model.spec.tensor_shard import TensorShard
from framework.optim.optimizer import OptimizerWrapper, toy_weights

_SHAPES = (256, 256), (256, 256), (256,), (256,)
"""Large enough for the optimizers that treat small tensors as AdamW does."""
_STEPS = 12
"""Optimizers that estimate a step size need some steps to begin."""

Split = Callable[[Sequence[Tensor]], list[list[Tensor]]]
"""Returns each rank's views of the tensors."""

_SPLITS: dict[str, Split] = {
    "none": lambda tensors: [list(tensors)],
    "stages": lambda tensors: [list(tensors[rank::2]) for rank in range(2)],
    "rows": lambda tensors: [[tensor.chunk(2, 0)[rank] for tensor in tensors] for rank in range(2)],
    "columns": lambda tensors: [[tensor.chunk(2, -1)[rank] for tensor in tensors] for rank in range(2)],
}


def sharding_differences(algorithm: Component, splits: Sequence[str], device: str) -> dict[str, float] | str | None:
    """For each split, returns how far the updates differ from those of one rank, as a share of their size.

    It returns the error if the first step fails. It returns `None` where toy weights cannot tell: for an optimizer
    that draws random numbers or uses collectives.
    """
    try:
        _train(algorithm, _SPLITS["none"], device, steps=1)
    except Exception as error:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        needs_ranks = any(module.startswith(torch.distributed.__name__) for module in modules)
        return None if needs_ranks else f"{type(error).__name__}: {error}".rstrip(".")
    if not splits:
        return {}
    try:
        whole, again, *others = (_train(algorithm, _SPLITS[name], device) for name in ("none", "none", *splits))
    except Exception:
        return None
    differences = [float((other - whole).norm() / whole.norm()) for other in others]
    return dict(zip(splits, differences, strict=True)) if torch.allclose(again, whole, atol=0) else None


def _train(algorithm: Component, split: Split, device: str, steps: int = _STEPS) -> Tensor:
    """Returns how the weights moved. Each rank has an optimizer of its own."""
    generator = torch.Generator().manual_seed(0)

    def draw() -> list[Tensor]:
        """Every tensor, row and column has a scale of its own, so that no shard's statistics are the whole's."""
        ramp = torch.logspace(-1, 0, _SHAPES[0][0])
        drawn = [torch.randn(shape, generator=generator) * 4**-index for index, shape in enumerate(_SHAPES)]
        return [(each * (ramp if each.ndim == 1 else ramp + ramp[:, None])).to(device) for each in drawn]

    initial, trend = split(draw()), draw()
    named = list(map(toy_weights, initial))
    ranks, optimizers = (
        [[weight for _, weight, _ in each] for each in named],
        [OptimizerWrapper(each, algorithm) for each in named],
    )
    for weight in itertools.chain(*ranks):
        if weight.ndim == 2:
            spec = ParameterSpec(tuple(weight.shape))
            vars(weight)["logical_matrices"] = _LeftAsTheyAre(spec, TensorShard.full(spec.shape))
    for _ in range(steps):
        gradients = split([steady + noise for steady, noise in zip(trend, draw(), strict=True)])
        for optimizer, weights, views in zip(optimizers, ranks, gradients, strict=True):
            for weight, view in zip(weights, views, strict=True):
                weight.grad = view.contiguous()
            optimizer.apply(max(optimizer.peak_lr, 0.01), divisor=1)
    moved = [torch.empty(shape, device=device) for shape in _SHAPES]
    for views, weights, befores in zip(split(moved), ranks, initial, strict=True):
        for view, weight, before in zip(views, weights, befores, strict=True):
            view.copy_(weight.detach() - before)
    return torch.cat([tensor.flatten() for tensor in moved]).double()


class _LeftAsTheyAre(LogicalMatrices):
    """What an optimizer does to whole matrices is the same under any layout, so the trial leaves it out."""

    def _applied(self, function: Callable[[Tensor], Tensor], whole: Tensor) -> Tensor:
        return whole
