"""The interleaved 1F1B schedule: Megatron's virtual pipeline parallelism."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from framework.config.settings import Count
from framework.schedules.actions import Action, Kind, Order, alternate
from framework.schedules.base import Schedule
from framework.schedules.costs import Costs


@dataclass
class Interleaved(Schedule):
    """1F1B over `chunks` stages a rank (Narayanan et al. 2021), which divides the idle time by `chunks`."""

    chunks: Annotated[Count, Field(le=64)]

    def stage_ranks(self) -> Sequence[int]:
        return list(range(self.pp)) * self.chunks

    def accepts(self, microbatches: int) -> bool:
        return microbatches % self.pp == 0

    def order(self, microbatches: int, costs: Costs) -> Order:
        order = []
        for rank in range(self.pp):
            stages = self.topology.stages_of(rank)
            forwards = self._in_rounds(Kind.FORWARD, stages, microbatches)
            backwards = self._in_rounds(Kind.BACKWARD, stages[::-1], microbatches)
            # Microbatch 0 reaches this rank's last stage, then goes to the last rank and comes back.
            lead = (self.chunks - 1) * self.pp + 2 * (self.pp - 1 - rank) + 1
            order.append(alternate(forwards, backwards, lead))
        return order

    def _in_rounds(self, kind: Kind, stages: Sequence[int], microbatches: int) -> list[Action]:
        """Lists actions in rounds, each of which takes `pp` microbatches through the stages in turn."""
        return [
            Action(kind, stage, first + offset)
            for first in range(0, microbatches, self.pp)
            for stage in stages
            for offset in range(self.pp)
        ]
