"""The hook that runs on every rank, and what it may see there."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from framework.config.components import build, checked
from framework.config.settings import Component, Reduction

if TYPE_CHECKING:
    from torch import Tensor

    from framework.distributed.sharded_parameters import ShardedParameters


@dataclass(frozen=True)
class RankView:
    """One rank's parameters and gradients, by Megatron's names. Under `tp` and ZeRO they are its shards.

    They are the rank's own tensors, so a callback must not change them, and must copy what it keeps.
    """

    step: int
    rank: int
    _params: ShardedParameters
    _loss_scale: float

    def named_parameters(self, remove_duplicate: bool = True) -> Iterator[tuple[str, Tensor]]:
        """The weights before this step's update. With `remove_duplicate`, just one rank yields each shard."""
        for name, param in self._params.items():
            if param.counted or not remove_duplicate:
                yield name, param.master.detach()

    def named_gradients(self, remove_duplicate: bool = True) -> Iterator[tuple[str, Tensor]]:
        """The whole step's gradients, unscaled and not yet clipped. A frozen parameter has none."""
        for name, _ in self.named_parameters(remove_duplicate):
            if self._params[name].spec.has_gradient:
                gradient = self._params[name].master.grad
                assert gradient is not None
                yield name, gradient if self._loss_scale == 1 else gradient / self._loss_scale


class WorkerCallback:
    """Measures something on every rank of each site that lists it in `worker_callbacks`. The leader logs the result.

    It is also built once before launch, to check its settings, so its constructor should do no work.
    """

    reduction: ClassVar[Reduction] = "sum"
    """How the leader combines the numbers that several ranks return under one name. `norm` is the Euclidean."""

    def after_backward(self, view: RankView) -> Mapping[str, Tensor | float]:
        """Fires in each step, once the gradients are reduced. It must not communicate with other ranks.

        Returns numbers by name. Tensors of one element reach the host with the step's statistics, at no further wait.
        """
        raise NotImplementedError


def build_worker_callbacks(components: Mapping[str, Component]) -> dict[str, WorkerCallback]:
    built = {name: build(WorkerCallback, each, f"worker_callbacks.{name}") for name, each in components.items()}
    for name, callback in built.items():
        checked(Reduction, callback.reduction, f"worker_callbacks.{name}.reduction")
    return built
