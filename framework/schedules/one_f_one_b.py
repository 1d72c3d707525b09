"""The 1F1B schedule, and its special case without a pipeline."""

from framework.schedules.actions import Kind, Order, alternate, passes
from framework.schedules.base import Schedule
from framework.schedules.costs import Costs


class OneFOneB(Schedule):
    """1F1B with one stage a rank: each rank fills the pipeline behind it, then alternates backward and forward."""

    def order(self, microbatches: int, costs: Costs) -> Order:
        return [
            alternate(
                passes(Kind.FORWARD, stage, microbatches),
                passes(Kind.BACKWARD, stage, microbatches),
                lead=self.pp - stage,
            )
            for stage in range(self.pp)
        ]


class Single(OneFOneB):
    """The schedule without pipeline parallelism: one stage holds the whole model."""

    def __init__(self, pp: int) -> None:
        if pp != 1:
            raise ValueError(f"single has one rank, not pp={pp}. Choose another, such as parallelism=pp.")
        super().__init__(pp)
