"""Any `torch.optim` optimizer, driven by the leader's verdicts."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from framework.components import build
from framework.errors import UserError
from framework.settings import Component


class Updater:
    def __init__(self, weights: Iterable[nn.Parameter], algorithm: Component) -> None:
        self._weights = list(weights)
        groups = [
            {"params": [weight for weight in self._weights if weight.ndim > 1]},
            {"params": [weight for weight in self._weights if weight.ndim == 1], "weight_decay": 0.0},
        ]
        self._optimizer = build(torch.optim.Optimizer, algorithm, "optimizer", params=groups)

    @property
    def peak_lr(self) -> float:
        return float(self._optimizer.defaults["lr"])

    def apply(self, lr: float, divisor: float) -> None:
        """Divides the gradients by `divisor`, updates the weights, and forgets the gradients."""
        if divisor != 1:
            torch._foreach_div_([weight.grad for weight in self._weights if weight.grad is not None], divisor)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self.discard()

    def state(self, weight: nn.Parameter) -> dict[str, Any]:
        return self._optimizer.state.get(weight, {})

    def load_state(self, states: Mapping[nn.Parameter, dict[str, Any]]) -> None:
        """The settings stay as they are. The optimizer knows on which device each tensor belongs."""
        whole = self._optimizer.state_dict()
        weights = (weight for group in self._optimizer.param_groups for weight in group["params"])
        whole["state"] = {index: states[weight] for index, weight in enumerate(weights) if states[weight]}
        self._optimizer.load_state_dict(whole)

    def discard(self) -> None:
        self._optimizer.zero_grad(set_to_none=True)


def check_optimizer(algorithm: Component, in_pieces: bool) -> None:
    """Builds it for toy weights. It takes no step, which would initialise CUDA."""
    try:
        updater = Updater([nn.Parameter(torch.ones(shape)) for shape in ((2, 2), (2,))], algorithm)
    except RuntimeError as error:
        raise UserError(f"optimizer: {error}") from None
    if in_pieces and isinstance(updater._optimizer, torch.optim.Adafactor | torch.optim.Muon):
        raise UserError(
            f"optimizer._target_={algorithm['_target_']} works on whole matrices, and would learn something else "
            "from their pieces. Set parallelism.tp=1 and parallelism.zero_stage=0."
        )
