"""Summarizes the rows of metrics.jsonl."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_SPIKE_SIGMAS = 6
_SPIKE_MIN_STEPS = 10
_MEDIAN_CHANGE_IN_SIGMAS = 0.954  # between two draws of a normal distribution


def figures(metrics: Sequence[Mapping[str, Any]], cap: float | None = None) -> dict[str, Any]:
    """Returns a run's summary statistics: counts of steps, the median speed, and the first and last metrics.

    An evaluation is `final` only if it is of the last step, which it is not after a signal.
    """
    steps = [row for row in metrics if "clip/zero_grad_flag" in row]
    last_step = max((row["step"] for row in metrics), default=0)
    speeds = [row["perf/tokens_per_second"] for row in steps]
    clipped = sum(map(was_clipped, steps))
    dropped = sum(map(was_dropped, steps))
    return {
        "steps": steps[-1]["step"] if steps else 0,
        "clipped_steps": clipped,
        "capped_steps": sum(was_capped(row, cap) for row in steps),
        "caught_steps": sum(was_caught(row, cap) for row in steps),
        "steps_at_cap": sum(is_at_cap(row, cap) for row in steps),
        "clipped_tensors": sum(row.get("clip/clipped_tensors", 0) for row in steps),
        "dropped_steps": dropped,
        "clipped_share": clipped / len(steps) if steps else None,
        "dropped_share": dropped / len(steps) if steps else None,
        "spike_score": spike_score([row["train/loss"] for row in steps if "train/loss" in row]),
        "overflowed_steps": sum(row.get("precision/overflow", 0) for row in steps),
        "tokens_per_second": statistics.median(speeds) if speeds else None,
        "initial": {
            name: value for row in metrics if row["step"] == 0 for name, value in row.items() if name != "step"
        },
        "final": {
            name: value
            for row in metrics
            for name, value in row.items()
            if name != "step" and (row["step"] == last_step or not name.startswith(("val/", "test/")))
        },
    }


def spike_score(losses: Sequence[float | None]) -> float | None:
    """The share of the losses that are not finite, or that jump far over the median of the five before.

    Far is six sigma, and a tenth of that median. Sigma comes from the median change between steps over the 50 around,
    which neither a falling curve nor the spikes themselves move much.
    """
    values = np.array([loss for loss in losses if loss is not None])
    if len(values) < _SPIKE_MIN_STEPS:
        return None
    changes = np.pad(np.abs(np.diff(values)), (25, 24), mode="symmetric")
    sigmas = np.median(sliding_window_view(changes, 50), axis=1) / _MEDIAN_CHANGE_IN_SIGMAS
    before = np.median(sliding_window_view(np.pad(values[:-1], (4, 0), mode="edge"), 5), axis=1)
    spikes = np.count_nonzero(values[1:] - before > np.maximum(_SPIKE_SIGMAS * sigmas, 0.1 * np.abs(before)))
    return (int(spikes) + len(losses) - len(values)) / len(losses)


def cap_of(config: Mapping[str, Any]) -> float | None:
    """The fixed threshold in a run's settings."""
    return config.get("optimizer", {}).get("clip", {}).get("max_norm")


def global_divisor(row: Mapping[str, Any]) -> float:
    """What all gradients of a step were divided by, before any single tensor was."""
    if not row.get("clip/clipped_tensors"):
        return row.get("clip/clip_coef", 1) or math.inf  # Infinity is logged as null.
    norm = row.get("clip/max_grad_norm")
    threshold = row.get("clip/max_norm")
    return max(1.0, norm / threshold) if norm and threshold else 1.0


def is_at_cap(row: Mapping[str, Any], cap: float | None) -> bool:
    """Whether the cap was a step's threshold. The moving mean of `reference`, which has no cap, may stick at 1 too."""
    return cap is not None and row.get("clip/max_norm") == cap and row.get("clip/moving_avg_max_grad_norm") != cap


def was_capped(row: Mapping[str, Any], cap: float | None) -> bool:
    return global_divisor(row) != 1 and is_at_cap(row, cap)


def was_caught(row: Mapping[str, Any], cap: float | None) -> bool:
    """Whether a moving threshold has clipped the step."""
    return global_divisor(row) != 1 and not was_capped(row, cap)


def was_clipped(row: Mapping[str, Any]) -> bool:
    """Whether any gradient was scaled. The inf-norm, and so `clip_coef`, shows only the largest tensor's scaling."""
    return row.get("clip/clip_coef", 1) != 1 or bool(row.get("clip/clipped_tensors"))


def was_dropped(row: Mapping[str, Any]) -> bool:
    """Whether the clipping policy dropped the step. An fp16 overflow never reaches the policy, and does not count."""
    return bool(row["clip/zero_grad_flag"] and not row.get("precision/overflow"))
