"""The DualPipeV schedule."""

from collections import Counter, deque
from collections.abc import Sequence

from framework.schedules.actions import Action, Kind, Order
from framework.schedules.base import Schedule
from framework.schedules.costs import Costs

_STAGE_PASSES = Kind.FORWARD, Kind.BACKWARD, Kind.INPUT_GRADIENT


class DualPipeV(Schedule):
    """DeepSeek's V-shaped DualPipe. The model runs down the ranks and back up again.

    While the pipeline fills and drains, only input gradients are on the critical path. The weight
    gradients that they leave behind fill what would be idle time.
    """

    def stage_ranks(self) -> Sequence[int]:
        return [*range(self.pp), *reversed(range(self.pp))]

    def accepts(self, microbatches: int) -> bool:
        return microbatches >= 2 * self.pp

    def order(self, microbatches: int, costs: Costs) -> Order:
        return [self._actions(rank, microbatches) for rank in range(self.pp)]

    def _actions(self, rank: int, microbatches: int) -> list[Action]:
        """Lists one rank's actions. `down` is its stage on the way down the ranks, and `up` that on the way back."""
        down = rank
        up = 2 * self.pp - 1 - rank
        below = self.pp - 1 - rank  # ranks between this one and the tip of the V
        f_down, b_down, i_down = ((kind, down) for kind in _STAGE_PASSES)
        f_up, b_up, i_up = ((kind, up) for kind in _STAGE_PASSES)
        w = (Kind.WEIGHT_GRADIENT, -1)  # of whichever stage has waited longest
        moves = [
            *[f_down] * (2 * below),
            *[f_down, f_up] * (rank + 1),
            *[i_up, w, f_up] * below,
            *[f_down, b_up, f_up, b_down] * (microbatches - 2 * self.pp + rank + 1),  # the steady state
            *[b_up, f_up, b_down] * below,
            *([b_up, b_down] * (rank + 1))[: rank + 1],
            *([i_up, i_down] * (rank + 1))[rank + 1 :],
            *[w, i_down] * below,
            *[w] * (rank + 1),
        ]
        return _numbered(moves)


def _numbered(moves: Sequence[tuple[Kind, int]]) -> list[Action]:
    """Gives each move its stage's next microbatch."""
    taken: Counter[tuple[int, bool]] = Counter()
    deferred: deque[Action] = deque()
    actions = []
    for kind, stage in moves:
        if kind is Kind.WEIGHT_GRADIENT:
            actions.append(deferred.popleft()._replace(kind=kind))
            continue
        lane = stage, kind is Kind.FORWARD
        actions.append(Action(kind, stage, taken[lane]))
        taken[lane] += 1
        if kind is Kind.INPUT_GRADIENT:
            deferred.append(actions[-1])
    return actions
