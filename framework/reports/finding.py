"""Says in a few sentences what a comparison shows: which value is best, or that they tie, or why they must."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from framework.reports.intervals import CONFIDENCE, Estimate
from framework.reports.run import SeedGroup
from framework.reports.tables import counted

if TYPE_CHECKING:
    from framework.reports.comparison import Comparison

_DECAY = "optimizer.clip.ema_decay"
_MOST_SEEDS = 1000


def finding(comparison: Comparison) -> str | None:
    """Returns `None` if there are not two settings with a result."""
    metrics = comparison.metrics
    groups = [group for group in comparison.groups if group.finals(metrics.judged)]
    if metrics.obstacle:
        return f"These runs are not ranked: {metrics.obstacle}."
    if len(groups) < 2 or metrics.mode is None:
        return None
    sign = 1 if metrics.mode == "min" else -1
    best, *others = sorted(
        groups, key=lambda group: sign * (Estimate(list(group.finals(metrics.judged).values())).mean or 0)
    )
    leads = [(other, Estimate([sign * each for each in other.less(best, metrics.judged).values])) for other in others]
    beaten = [(other, lead) for other, lead in leads if lead.interval and lead.interval[0] > 0]
    if beaten:
        tied = [(other, lead) for other, lead in leads if not (lead.interval and lead.interval[0] > 0)]
        return _winner(comparison, best, beaten) + _ties(comparison, tied)
    return _tie(comparison, best, leads)


def _winner(comparison: Comparison, best: SeedGroup, beaten: list[tuple[SeedGroup, Estimate]]) -> str:
    """The lead is over the baseline if that is beaten, and else over the next best that is."""
    key, value = comparison.baseline or ("", None)
    other, lead = next((pair for pair in beaten if pair[0].first.setting(key) == value), beaten[0])
    low, high = lead.interval or (0, 0)
    direction = "lower" if comparison.metrics.mode == "min" else "higher"
    return (
        f"{comparison.name_of(best)} is best: its {comparison.metrics.judged} is {lead.mean:.3g} {direction} than with "
        f"{comparison.name_of(other)} ({CONFIDENCE:.0%} interval {low:.2g} to {high:.2g}, "
        f"{counted(len(lead.values), 'seed')})."
    )


def _ties(comparison: Comparison, tied: list[tuple[SeedGroup, Estimate]]) -> str:
    if not tied:
        return ""
    names = [comparison.name_of(other) for other, _ in tied]
    listed = " and ".join(names) if len(names) < 3 else f"{names[0]} and {len(names) - 1} more"
    return f" It ties with {listed}.{_seeds_needed(tied[0][1], f' it from {names[0]}')}"


def _tie(comparison: Comparison, best: SeedGroup, leads: list[tuple[SeedGroup, Estimate]]) -> str:
    judged, (worst, lead) = comparison.metrics.judged, leads[-1]
    if not lead.values:
        return f"{comparison.name_of(best)} has the best {judged}, on other seeds. Sweep the same seeds for all."
    if not any(any(each.values) for _, each in leads):
        return f"All end with the same {judged}.{_why_the_decay_is_idle(comparison)}"
    gap = f"{abs(lead.mean or 0):.2g} in {judged}, of {comparison.name_of(best)} over {comparison.name_of(worst)}"
    why = _why_the_decay_is_idle(comparison)
    if lead.interval is None:
        advice = why or " One seed cannot tell that from noise: sweep seed=0,1,2,3,4 too."
        return f"The largest lead is {gap}.{advice}"
    return f"They tie: the largest lead, {gap}, is within noise.{why or _seeds_needed(lead, '')}"


def _seeds_needed(lead: Estimate, what: str) -> str:
    """By the usual rule for finding a difference of this size in four sweeps of five."""
    if not lead.mean or not lead.spread:
        return ""
    seeds = max(len(lead.values) + 1, math.ceil((2.8 * lead.spread / lead.mean) ** 2) + 2)
    if seeds > _MOST_SEEDS:
        return f" Not even {_MOST_SEEDS:,} seeds would tell{what}."
    return f" About {seeds} seeds would tell{what}."


def _why_the_decay_is_idle(comparison: Comparison) -> str:
    """The decay moves thresholds, so it acts only in the steps in which one of those clips."""
    runs = [run for run in comparison.runs if run.settings.get(_DECAY) and run.summary["steps"]]
    if _DECAY not in comparison.keys or not runs:
        return ""
    steps, at_cap, caught, tensors = (
        sum(run.summary[key] for run in runs) / len(runs)
        for key in ("steps", "steps_at_cap", "caught_steps", "clipped_tensors")
    )
    if caught > 0.02 * steps:
        return ""
    cause = f"the moving threshold caught {caught:.2g} of {steps:,.0f} steps"
    if at_cap > steps / 2:
        cause = f"the cap was the threshold in {at_cap:,.0f} of {steps:,.0f} steps"
    if tensors:
        return f" The decay could act only on single tensors, since {cause}."
    return f" The decay could not act: {cause}." if not caught else f" The decay could hardly act: {cause}."
