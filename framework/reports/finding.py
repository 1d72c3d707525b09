"""Summarizes a comparison in a few sentences: which setting is best, or that the settings tie, and why."""

from __future__ import annotations

import math
import statistics
from typing import TYPE_CHECKING

from framework.reports.intervals import CONFIDENCE, Estimate
from framework.reports.run import SeedGroup
from framework.reports.tables import counted

if TYPE_CHECKING:
    from framework.reports.comparison import Comparison

_DECAY = "optimizer.clip.ema_decay"
_MAX_SEEDS = 1000


def finding(comparison: Comparison) -> str | None:
    """Returns the summary, or `None` if there is nothing to compare."""
    metrics = comparison.metrics
    groups = [group for group in comparison.groups if group.finals(metrics.judged)]
    if metrics.obstacle:
        return f"These runs are not ranked: {metrics.obstacle}."
    if len(comparison.groups) < 2 or not groups or metrics.mode is None:
        return None
    sentences = [_runs_left_out(comparison), _ranking(comparison, groups) if len(groups) > 1 else ""]
    return " ".join(filter(None, sentences)) or None


def _runs_left_out(comparison: Comparison) -> str:
    """Names the runs that failed or diverged, since their setting looks better without them."""
    judged = comparison.metrics.judged
    lost = []
    for group in comparison.groups:
        ended = [run for run in group.runs.values() if run.summary["status"] != "unfinished"]
        if count := sum(run.final(judged) is None for run in ended):
            share = f"{count} of {len(group.runs)} with " if len(group.runs) > 1 else ""
            lost.append(share + comparison.name_of(group))
    return f"Runs that ended without a finite {judged} are left out: {_listed(lost)}." if lost else ""


def _ranking(comparison: Comparison, groups: list[SeedGroup]) -> str:
    judged = comparison.metrics.judged
    sign = 1 if comparison.metrics.mode == "min" else -1

    def lead(group: SeedGroup, other: SeedGroup) -> Estimate:
        return Estimate([sign * each for each in other.minus(group, judged).values])

    def merit(group: SeedGroup) -> tuple[float, float]:
        """Settings are compared on the seeds that they share, so a lost seed does not move one up."""
        own_mean = statistics.fmean(group.finals(judged).values())
        return sum(lead(group, other).mean or 0 for other in groups), -sign * own_mean

    best, *others = sorted(groups, key=merit, reverse=True)
    leads = [(other, lead(best, other)) for other in others]
    beaten = [(other, each) for other, each in leads if _is_clear(each)]
    if not beaten:
        return _no_winner(comparison, best, leads)
    text = _winner(comparison, best, beaten)
    if tied := [(comparison.name_of(other), each) for other, each in leads if not _is_clear(each)]:
        name, closest = tied[0]
        text += f" It ties with {_listed([name for name, _ in tied])}.{_seeds_needed(closest, f'it from {name}')}"
    return text


def _is_clear(lead: Estimate) -> bool:
    return lead.interval is not None and lead.interval[0] > 0


def _winner(comparison: Comparison, best: SeedGroup, beaten: list[tuple[SeedGroup, Estimate]]) -> str:
    """States the best setting's lead: over the baseline if it beats that, or else over the best that it beats."""
    key, value = comparison.baseline or ("", None)
    other, lead = next((pair for pair in beaten if pair[0].first.setting(key) == value), beaten[0])
    low, high = lead.interval or (0, 0)
    direction = "lower" if comparison.metrics.mode == "min" else "higher"
    interval = f"{CONFIDENCE:.0%} interval {_rounded(low)} to {_rounded(high)}, {counted(len(lead.values), 'seed')}"
    return (
        f"{comparison.name_of(best)} is best: its {comparison.metrics.judged} is {_rounded(lead.mean or 0, 3)} "
        f"{direction} than with {comparison.name_of(other)} ({interval})."
    )


def _no_winner(comparison: Comparison, best: SeedGroup, leads: list[tuple[SeedGroup, Estimate]]) -> str:
    """Describes a comparison whose best setting has no lead beyond noise. Another may still beat the baseline."""
    judged = comparison.metrics.judged
    leader = comparison.name_of(best)
    worst, lead = max(leads, key=lambda pair: (min(len(pair[1].values), 2), pair[1].mean or 0))
    if not lead.values:
        return f"{leader} has the best {judged}, on other seeds. Sweep the same seeds for all."
    why, can_act = _what_limits_the_decay(comparison)
    if not any(any(each.values) for _, each in leads):
        return f"All end with the same {judged}.{why}"
    gap = f"{_rounded(lead.mean or 0)} in {judged}, of {leader} over {comparison.name_of(worst)}"
    if lead.interval is None:
        advice = " One seed cannot tell that from noise: sweep seed=0,1,2,3,4 too." if can_act else ""
        return f"The largest lead is {gap}.{why}{advice}"
    noise = f"the largest lead, {gap}, is within noise.{why}{_seeds_needed(lead, 'them') if can_act else ''}"
    rows = zip(comparison.groups, comparison.values, strict=True)
    clear = [(group, row["verdict"]) for group, row in rows if row["verdict"] in ("better", "worse")]
    if not clear:
        return f"They tie: {noise}"
    group, verdict = min(clear, key=lambda pair: pair[1] != "better")
    return f"{comparison.name_of(group)} is {verdict} than the baseline. None is clearly the best: {noise}"


def _seeds_needed(lead: Estimate, what: str) -> str:
    """Says how many seeds would detect a difference of this size with a statistical power of 80%."""
    if not lead.mean or not lead.spread:
        return ""
    seeds = max(len(lead.values) + 1, math.ceil((2.8 * lead.spread / lead.mean) ** 2) + 2)
    if seeds > _MAX_SEEDS:
        return f" Not even {_MAX_SEEDS:,} seeds would distinguish {what}."
    return f" About {seeds} seeds would distinguish {what}."


def _what_limits_the_decay(comparison: Comparison) -> tuple[str, bool]:
    """Says why the decay had little effect, if so, and whether it had any. It acts only through a moving threshold."""
    runs = [run for run in comparison.runs if run.settings.get(_DECAY) and run.summary["steps"]]
    if _DECAY not in comparison.keys or "optimizer/clip" in comparison.keys or not runs:
        return "", True
    steps, at_cap, caught, tensors = (
        sum(run.summary[key] for run in runs) / len(runs)
        for key in ("steps", "steps_at_cap", "caught_steps", "clipped_tensors")
    )
    if caught > 0.02 * steps or (tensors and at_cap <= steps / 2):
        return "", True
    cause = f"the moving threshold caught {_rounded(caught)} of {steps:,.0f} steps"
    if at_cap > steps / 2:
        cause = f"the cap was the threshold in {at_cap:,.0f} of {steps:,.0f} steps"
    if tensors:
        return f" The decay acted on single tensors, while {cause}.", True
    return f" The decay could {'hardly' if caught else 'not'} act: {cause}.", False


def _listed(names: list[str]) -> str:
    return " and ".join(names) if len(names) < 3 else f"{names[0]} and {len(names) - 1} more"


def _rounded(value: float, digits: int = 2) -> str:
    """To so many significant digits, and 570 in place of 5.7e+02."""
    return f"{float(f'{value:.{digits}g}'):g}"
