"""Spans of a rank's time, simulated or measured, from which timelines and costs are made."""

from typing import NamedTuple

from framework.schedules.actions import Action

WAIT = "wait"
"""The name of a span in which a rank waits for a tensor from another."""
NORM = "norm"
UPDATE = "update"


class Span(NamedTuple):
    """An interval, in seconds, that a rank spent on one action, on waiting, on the norm or on the update."""

    rank: int
    name: str
    """`str(action)`, or one of the names above. Checkpoints store spans with their names in this form."""
    start: float
    end: float

    @property
    def action(self) -> Action | None:
        return None if self.name in (WAIT, NORM, UPDATE) else Action.parse(self.name)
