import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from framework.schedules.actions import Order, Topology
from framework.schedules.costs import Costs


@dataclass
class Schedule(abc.ABC):
    """Says which rank holds which stage, and in what order each rank works. It touches no tensor."""

    pp: int
    """The number of pipeline ranks."""

    has_link: ClassVar[bool] = False
    """Whether rank 0 is an edge machine, with the other ranks in a cloud behind the link."""

    def stage_ranks(self) -> Sequence[int]:
        """The rank of each stage, in model order. Stage 0 is on rank 0."""
        return range(self.pp)

    def accepts(self, microbatches: int) -> bool:
        """Whether `order` works for this count."""
        return True

    def preferred_microbatches(self) -> int:
        """The count that keeps the ranks busy. `microbatches=auto` starts from it."""
        return 1 if self.pp == 1 else 2 * self.pp

    @abc.abstractmethod
    def order(self, microbatches: int, costs: Costs) -> Order:
        """Each rank's actions for one step. Runs on the leader, and again whenever `costs` have drifted."""

    @property
    def topology(self) -> Topology:
        return Topology(tuple(self.stage_ranks()), self.has_link)
