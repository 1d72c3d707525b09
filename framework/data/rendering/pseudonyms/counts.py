"""Counts the replacements in a split."""

from collections import Counter
from collections.abc import Iterable

from framework.data.rendering.pseudonyms.vault import Replacement

_SHOWN = 3
_REMEMBERED = 10_000


class ReplacementCounts:
    """How many identifiers of each kind were replaced, and which most often. It forgets rare ones, to stay small."""

    def __init__(self, kinds: Iterable[str]) -> None:
        self.totals = dict.fromkeys(kinds, 0)
        self._seen: dict[str, Counter[Replacement]] = {kind: Counter() for kind in self.totals}

    def add(self, replacements: Iterable[Replacement]) -> None:
        for replacement in replacements:
            self.totals[replacement.kind] += 1
            seen = self._seen[replacement.kind]
            seen[replacement] += 1
            if len(seen) > _REMEMBERED:
                self._seen[replacement.kind] = Counter(dict(seen.most_common(_REMEMBERED // 10)))

    def most_frequent(self) -> list[tuple[str, str, str, int]]:
        """The kind, the original, the stand-in and the count of a few identifiers of each kind."""
        return [(*each, count) for seen in self._seen.values() for each, count in seen.most_common(_SHOWN)]
