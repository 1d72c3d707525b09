"""The order of a weighted mixture, as a function of the seed and the position alone."""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

_HALF = Fraction(1, 2)


class Mixture:
    """Draws from each entry in proportion to its weight. An entry goes through all its samples before any repeats."""

    def __init__(self, entries: np.ndarray, weights: Sequence[float], seed: int, shuffle: bool) -> None:
        self._members = members_by_entry(entries, len(weights))
        self._weights = weights
        self._seed = seed
        self._shuffle = shuffle
        self._orders: dict[int, tuple[int, np.ndarray]] = {}
        self._position = 0
        self._draws = interleave(weights)

    def sample_numbers(self, positions: range) -> list[int]:
        if positions.start != self._position:  # Starting anew takes time for each entry.
            self._draws = interleave(self._weights, positions.start)
        self._position = positions.stop
        return [self._sample_number(entry, draw) for entry, draw in itertools.islice(self._draws, len(positions))]

    def _sample_number(self, entry: int, draw: int) -> int:
        members = self._members[entry]
        epoch, position = divmod(draw, len(members))
        if not self._shuffle:
            return int(members[position])
        if entry not in self._orders or self._orders[entry][0] != epoch:
            self._orders[entry] = epoch, np.random.default_rng([self._seed, epoch, 2, entry]).permutation(members)
        return int(self._orders[entry][1][position])


def members_by_entry(entries: np.ndarray, count: int) -> list[np.ndarray]:
    """The numbers of each entry's samples."""
    return np.split(np.argsort(entries, kind="stable"), np.cumsum(np.bincount(entries, minlength=count))[:-1])


def interleave(weights: Sequence[float], start: int = 0) -> Iterator[tuple[int, int]]:
    """Yields, from position `start` on, which entry is drawn from and how often it has been before.

    Draw n of an entry is due at the time (n + 1/2) / share, so any stretch of positions has each entry's share.
    """
    exact = [Fraction(str(weight)) for weight in weights]
    total = sum(exact)
    shares = [weight / total for weight in exact]
    earlier = max(start - len(shares), 0)  # No more than `start` draws are due before this time.
    drawn = [math.ceil(earlier * share - _HALF) for share in shares]
    due = sorted(((drawn[entry] + _HALF) / share, entry) for entry, share in enumerate(shares))
    for position in itertools.count(sum(drawn)):
        time, entry = due[0]
        if position >= start:
            yield entry, drawn[entry]
        drawn[entry] += 1
        heapq.heapreplace(due, (time + 1 / shares[entry], entry))
