"""Wraps any `torch.optim` optimizer, to apply the leader's clipping decisions."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from framework.config.components import build
from framework.config.settings import Component, ParameterGroup
from framework.errors import UserError
from framework.model.ops import optimizer_step
from framework.model.spec.parameter import ParameterSpec


class _GroupKey(NamedTuple):
    """What sets a parameter group apart. `None` stands for the optimizer's own setting."""

    lr_ratio: float = 1.0
    weight_decay: float | None = None


class OptimizerWrapper:
    """Updates a rank's master weights with the configured optimizer.

    Weights that learn locally (LU-LoRA) bypass it: they take plain steps of `local_lr` against their `grad`. A router's
    bias does the same, with steps of 1.
    """

    def __init__(
        self,
        weights: Iterable[tuple[str, nn.Parameter, ParameterSpec]],
        algorithm: Component,
        local_lr: float = 0,
        step: optimizer_step.OptimizerStep = optimizer_step.reference,
        assigned: Mapping[str, ParameterGroup] | None = None,
    ) -> None:
        """`assigned` has the group of each parameter that `optimizer.groups` matches."""
        groups: dict[_GroupKey, dict[str, nn.Parameter]] = {_GroupKey(): {}, _GroupKey(weight_decay=0.0): {}}
        self._step = step
        self._local: dict[float, list[nn.Parameter]] = {}  # by their learning rate
        self._frozen: list[nn.Parameter] = []
        for name, master, spec in weights:
            own = (assigned or {}).get(name, ParameterGroup("*"))
            lr_ratio = spec.lr_ratio * own.lr_ratio
            if spec.frozen:
                self._frozen.append(master)
            elif spec.learns != "backprop":
                self._local.setdefault((local_lr if spec.learns == "locally" else 1.0) * lr_ratio, []).append(master)
            else:
                weight_decay = 0.0 if own.weight_decay is None and master.ndim == 1 else own.weight_decay
                groups.setdefault(_GroupKey(lr_ratio, weight_decay), {})[name] = master
        self._weights = [master for masters in groups.values() for master in masters.values()]
        params = [
            {"params": list(masters.values()), "param_names": list(masters)}
            | ({} if key.weight_decay is None else {"weight_decay": key.weight_decay})
            for key, masters in groups.items()
        ]
        self._optimizer = build(torch.optim.Optimizer, algorithm, "optimizer", params=params)
        self._keys = list(groups)

    @property
    def peak_lr(self) -> float:
        return float(self._optimizer.defaults["lr"])

    def apply(self, lr: float, divisor: float) -> None:
        """Divides the gradients by `divisor`, updates the weights, and clears the gradients."""
        for group, key in zip(self._optimizer.param_groups, self._keys, strict=True):
            group["lr"] = lr * key.lr_ratio
        self._step(self._optimizer, divisor)
        for local_lr, masters in self._local.items():
            directions: list[Any] = [master.grad for master in masters]
            torch._foreach_sub_([master.detach() for master in masters], directions, alpha=local_lr)
        self.zero_grad()

    def state(self, weight: nn.Parameter) -> dict[str, Any]:
        return self._optimizer.state.get(weight, {})

    def load_state(self, states: Mapping[nn.Parameter, dict[str, Any]]) -> None:
        """Loads each parameter's optimizer state onto the right device. The hyperparameters stay as they are."""
        whole = self._optimizer.state_dict()
        whole["state"] = {index: states[weight] for index, weight in enumerate(self._weights) if states[weight]}
        self._optimizer.load_state_dict(whole)

    def initial_state(self) -> dict[nn.Parameter, dict[str, Any]]:
        """The state with which each parameter begins. Load the weights after this, since it may change them.

        An optimizer makes its state in its first step, so this takes one with no gradient and no learning rate.
        """
        for weight in self._weights:
            weight.grad = torch.zeros_like(weight)
        for group in self._optimizer.param_groups:
            group["lr"] = 0.0
        self._optimizer.step()
        self.zero_grad()
        return {weight: self._optimizer.state.pop(weight, {}) for weight in self._weights}

    def zero_grad(self) -> None:
        self._optimizer.zero_grad(set_to_none=True)
        for master in itertools.chain(self._frozen, *self._local.values()):
            master.grad = None


def check_optimizer(algorithm: Component) -> None:
    """Validates the optimizer's config by building it for toy weights. It takes no step, which would start CUDA."""
    shapes = {"decoder.layers.0.mlp.linear_fc2.weight": (2, 2), "decoder.layers.0.input_layernorm.weight": (2,)}
    weights = [(name, nn.Parameter(torch.ones(shape)), ParameterSpec(shape)) for name, shape in shapes.items()]
    try:
        OptimizerWrapper(weights, algorithm)
    except RuntimeError as error:
        raise UserError(f"optimizer: {error}") from None
