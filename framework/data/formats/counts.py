"""Accounts for every record of a split: used or dropped, and why."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

_MOST_LISTED = 30
_POSITION = re.compile(r"(, (line|row|record) \d+)+\Z")

Location = tuple[int, str]
"""The number of a source among its split's, and a record's place there."""


@dataclass
class RecordCounts:
    """How many of a split's records were used or dropped, and why. `records` is `used` plus all of `dropped`."""

    records: int = 0
    used: int = 0
    truncated: int = 0
    dropped: dict[str, int] = field(default_factory=Counter)
    notes: dict[str, int] = field(default_factory=Counter)
    """Counts of the records that were used with a warning, such as a truncation."""
    data_formats: list[str] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """Those about whole files, or about the chat template."""
    first_seen: dict[str, Location] = field(default_factory=dict)
    """The first record of each reason in `dropped` and of each note, without the name of its file, which may change."""
    stop_tokens: list[int] = field(default_factory=list)
    """The tokens with which the supervised turns end."""
    replaced: dict[str, int] = field(default_factory=dict)
    """With pseudonyms, how many identifiers of each kind the used records had."""
    most_replaced: list[tuple[str, str, str, int]] = field(default_factory=list)
    """The most frequent of them, as in `ReplacementCounts`. They are for the screen, and for no file of a run."""

    def add_dropped(self, location: Location, reason: str) -> None:
        self.records += 1
        self.dropped[reason] += 1
        self._remember(reason, location)

    def add_used(self, location: Location, notes: Iterable[str]) -> None:
        self.records += 1
        self.used += 1
        for note in sorted(notes):
            note = note if note in self.notes or len(self.notes) < _MOST_LISTED else "a further warning"
            self.notes[note] += 1
            self._remember(note, location)

    def summary(self) -> dict[str, Any]:
        """The counts under their keys in `summary.json`."""
        counts = {key: getattr(self, key) for key in ("records", "used", "truncated", "dropped", "notes")}
        counts |= {"layouts": self.data_formats, "unused_columns": self.unused_columns, "remarks": self.warnings}
        return counts | {"replaced": self.replaced} if self.replaced else counts

    def _remember(self, reason: str, location: Location) -> None:
        if reason not in self.first_seen:
            source, where = location
            position = _POSITION.search(where)
            self.first_seen[reason] = source, position[0] if position else ""


def add_new(listed: list[Any], more: Iterable[Any]) -> None:
    """Appends the items that a list does not have yet, up to a length that can be shown."""
    for item in more:
        if item not in listed and len(listed) < _MOST_LISTED:
            listed.append(item)
