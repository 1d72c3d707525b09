"""Stretches of a rank's time, simulated or measured."""

from typing import NamedTuple

from framework.schedules.actions import Action

WAIT = "wait"
"""For a tensor from another rank."""
NORM = "norm"
UPDATE = "update"


class Span(NamedTuple):
    rank: int
    name: str
    """An action, or one of the names above."""
    start: float
    end: float

    @property
    def action(self) -> Action | None:
        return None if self.name in (WAIT, NORM, UPDATE) else Action.parse(self.name)
