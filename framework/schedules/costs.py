"""The cost model of the schedule simulator and planner."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from framework.schedules.actions import Action, Kind


@dataclass(frozen=True)
class Costs:
    """The seconds that each stage's passes take for one microbatch, and those of the link and the update."""

    forward: Sequence[float]
    input_gradient: Sequence[float]
    weight_gradient: Sequence[float]
    link_delay: float = 0.0
    """The link's one-way latency. Any number of tensors can be in transit at once."""
    link_transfer: float = 0.0
    """How long one tensor occupies its direction of the link."""
    update: float = 0.0
    """The time from the last rank's last action to the end of the step: the norm and the optimizer."""

    @classmethod
    def from_forward(cls, forward: Sequence[float], link_delay: float = 0.0) -> "Costs":
        """Builds textbook costs, in which either half of a backward pass takes as long as the forward pass."""
        return cls(forward, forward, forward, link_delay)

    def times(self, factor: float | Sequence[float]) -> "Costs":
        """Scales the stages' costs, all alike or each by its own factor. The link and the update stay as they are."""
        factors = factor if isinstance(factor, Sequence) else [factor] * len(self.forward)
        forward, input_gradient, weight_gradient = (
            [cost * factor for cost, factor in zip(costs, factors, strict=True)]
            for costs in (self.forward, self.input_gradient, self.weight_gradient)
        )
        return replace(self, forward=forward, input_gradient=input_gradient, weight_gradient=weight_gradient)

    def per_stage(self) -> list[float]:
        return [sum(costs) for costs in zip(self.forward, self.input_gradient, self.weight_gradient, strict=True)]

    def of(self, action: Action) -> float:
        match action.kind:
            case Kind.FORWARD:
                return self.forward[action.stage]
            case Kind.INPUT_GRADIENT:
                return self.input_gradient[action.stage]
            case Kind.WEIGHT_GRADIENT:
                return self.weight_gradient[action.stage]
            case Kind.BACKWARD:
                return self.input_gradient[action.stage] + self.weight_gradient[action.stage]
