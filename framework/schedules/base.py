"""The base class of pipeline schedules."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from framework.schedules.actions import Order, Topology
from framework.schedules.costs import Costs


@dataclass
class Schedule(abc.ABC):
    """A pipeline schedule: which rank holds which stage, and the order of each rank's actions. It touches no tensor."""

    pp: int
    """The number of pipeline ranks."""

    has_link: ClassVar[bool] = False
    """Whether rank 0 is an edge machine, with the other ranks in a cloud behind the link."""

    def stage_ranks(self) -> Sequence[int]:
        """Returns the rank of each stage, in model order. Stage 0 is on rank 0."""
        return range(self.pp)

    def accepts(self, microbatches: int) -> bool:
        """Whether `order` works for this number of microbatches."""
        return True

    def preferred_microbatches(self) -> int:
        """Returns the number of microbatches that keeps the ranks busy. `microbatches=auto` starts from it."""
        return 1 if self.pp == 1 else 2 * self.pp

    @abc.abstractmethod
    def order(self, microbatches: int, costs: Costs) -> Order:
        """Returns each rank's actions for one step. It runs on the leader, and again whenever `costs` have drifted."""

    @property
    def topology(self) -> Topology:
        return Topology(tuple(self.stage_ranks()), self.has_link)
