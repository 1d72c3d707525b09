"""The types that describe a schedule: actions, the transfers between stages, and the stages' topology."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class Kind(enum.StrEnum):
    """The kind of pass that an action computes."""

    FORWARD = "F"
    BACKWARD = "B"
    """The input gradient and the weight gradient in one action."""
    INPUT_GRADIENT = "I"
    WEIGHT_GRADIENT = "W"
    """The part of a backward pass that `INPUT_GRADIENT` left for later. No other stage waits for it."""


class Action(NamedTuple):
    """One pass of one stage over one microbatch. Stages count from 0, in model order."""

    kind: Kind
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind}{self.stage}.{self.microbatch}"

    @classmethod
    def parse(cls, text: str) -> "Action":
        stage, microbatch = text[1:].split(".")
        return cls(Kind(text[0]), int(stage), int(microbatch))


Order = Sequence[Sequence[Action]]
"""Each rank's actions, in the order in which it executes them."""


class Transfer(NamedTuple):
    """A tensor that a stage sends to its neighbor: hidden states to the next stage, their gradient to the previous."""

    source: int
    target: int
    microbatch: int

    @property
    def is_gradient(self) -> bool:
        return self.target < self.source


@dataclass(frozen=True)
class Topology:
    """Maps stages to pipeline ranks, and actions to the transfers that they consume and produce."""

    stage_ranks: tuple[int, ...]
    has_link: bool = False
    """Whether rank 0 is the edge, and the link lies between it and all other ranks."""
    forward_only: int = 0
    """The number of leading stages that have no backward pass, since nothing in them learns from a gradient."""

    @cached_property
    def stages(self) -> int:
        return len(self.stage_ranks)

    @cached_property
    def ranks(self) -> int:
        return max(self.stage_ranks) + 1

    def stages_of(self, rank: int) -> list[int]:
        return [stage for stage, holder in enumerate(self.stage_ranks) if holder == rank]

    def sum_by_rank(self, by_stage: Sequence[float]) -> list[float]:
        return [sum(by_stage[stage] for stage in self.stages_of(rank)) for rank in range(self.ranks)]

    def input_of(self, action: Action) -> Transfer | None:
        if action.kind is Kind.WEIGHT_GRADIENT:
            return None
        source = action.stage + (-1 if action.kind is Kind.FORWARD else 1)
        return Transfer(source, action.stage, action.microbatch) if 0 <= source < self.stages else None

    def output_of(self, action: Action) -> Transfer | None:
        if action.kind is Kind.WEIGHT_GRADIENT:
            return None
        target = action.stage + (1 if action.kind is Kind.FORWARD else -1)
        first = 0 if action.kind is Kind.FORWARD else self.forward_only
        return Transfer(action.stage, target, action.microbatch) if first <= target < self.stages else None

    def pruned(self, order: Order) -> Order:
        """Removes from `order` the backward passes of the `forward_only` stages, which a schedule also lists."""
        return [[a for a in actions if a.kind is Kind.FORWARD or a.stage >= self.forward_only] for actions in order]

    def ends(self, transfer: Transfer) -> tuple[int, int]:
        """Returns the sending and the receiving rank of `transfer`."""
        return self.stage_ranks[transfer.source], self.stage_ranks[transfer.target]

    def crosses_link(self, sender: int, receiver: int) -> bool:
        return self.has_link and (sender == 0) != (receiver == 0)

    def neighbors(self) -> list[tuple[int, int]]:
        """Lists every (sender, receiver) pair of different ranks that exchange tensors, in a fixed order."""
        upwards = {pair for pair in zip(self.stage_ranks, self.stage_ranks[1:], strict=False) if len(set(pair)) > 1}
        return sorted(upwards | {(receiver, sender) for sender, receiver in upwards})


def passes(kind: Kind, stage: int, microbatches: int) -> list[Action]:
    """Lists one stage's actions of one kind, in ascending order of microbatch."""
    return [Action(kind, stage, microbatch) for microbatch in range(microbatches)]


def alternate(forwards: Sequence[Action], backwards: Sequence[Action], lead: int) -> list[Action]:
    """Interleaves forwards and backwards as 1F1B does, after a warm-up of `lead` forwards."""
    actions = list(forwards[:lead])
    for index, backward in enumerate(backwards):
        actions += [backward, *forwards[lead + index : lead + index + 1]]
    return actions


def forward_only(topology: Topology, microbatches: int) -> Order:
    """Returns the order of an evaluation. Nothing is kept for a backward pass, so each stage runs ahead freely."""
    return [
        [action for stage in topology.stages_of(rank) for action in passes(Kind.FORWARD, stage, microbatches)]
        for rank in range(topology.ranks)
    ]


def format_order(order: Order) -> list[str]:
    return [" ".join(map(str, actions)) for actions in order]


def parse_order(lines: Iterable[str]) -> Order:
    return [[Action.parse(word) for word in line.split()] for line in lines]
