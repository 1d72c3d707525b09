"""Joins the gradients of several `TrainStep` commands into those of one optimizer step."""

from typing import Any

import torch
from torch import Tensor

from framework.distributed.sharded_parameters import ShardedParameters
from framework.model.spec.architecture import Architecture
from framework.optim.router_bias import loads_to_steps


class Accumulator:
    """Each command's gradient is a mean of its own, so the step's is their weighted mean. Experts' loads add up.

    It copies the gradients only if a step has more than one command.
    """

    def __init__(self, params: ShardedParameters, model: Architecture) -> None:
        self._model = model
        trained = params.trained.values()
        self._gradients: list[Any] = [each.gradient for each in trained if each.spec.learns != "balancing"]
        self._loads: list[Any] = [each.gradient for each in trained if each.spec.learns == "balancing"]
        self._share = 0.0
        self._earlier: list[Tensor] = []
        self._earlier_loads: list[Tensor] = []
        self._tokens = 0

    def begin(self, earlier_share: float) -> None:
        """Call it before the gradients are zeroed."""
        self._share = earlier_share
        if earlier_share:
            self._earlier = [gradient.clone() for gradient in self._gradients]
        else:
            self._earlier_loads = []
            self._tokens = 0

    def finish(self, tokens: int) -> None:
        """Call it once the command's gradients are reduced. It also turns the loads into the biases' steps."""
        if self._earlier:
            torch._foreach_lerp_(self._gradients, self._earlier, self._share)
            self._earlier = []
        if self._earlier_loads:
            torch._foreach_add_(self._loads, self._earlier_loads)
        self._earlier_loads = [load.clone() for load in self._loads]
        self._tokens += tokens
        loads_to_steps(self._loads, self._tokens, self._model)
