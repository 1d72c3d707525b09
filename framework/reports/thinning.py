"""Thins long curves to what a chart can show, and keeps their extremes."""

import math

import numpy as np

BUCKETS = 500


def thinned(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Keeps the ends, and the lowest and the highest point of each stretch."""
    if len(x) <= 2 * BUCKETS:
        return x, y
    kept = {0, len(x) - 1}
    for stretch in np.array_split(np.arange(len(x)), BUCKETS):
        finite = stretch[np.isfinite(y[stretch])]
        if len(finite):
            kept |= {finite[y[finite].argmin()], finite[y[finite].argmax()]}
        else:
            kept.add(stretch[0])  # The line stays broken there.
    return x[sorted(kept)], y[sorted(kept)]


def envelope(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The widest extent of a band in each stretch."""
    starts = stretch_starts(len(x))
    return x[starts], np.fmin.reduceat(low, starts), np.fmax.reduceat(high, starts)


def stretch_starts(points: int) -> np.ndarray:
    return np.arange(0, points, max(1, math.ceil(points / (2 * BUCKETS))))
