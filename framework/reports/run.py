"""A run as the reports see it, and the groups of runs that differ only in their seed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from framework.config.settings import flatten
from framework.reports.intervals import Estimate
from framework.runs.data_text import config_without_text, name_without_text
from framework.runs.folder import Identity, RunFolder
from framework.runs.metrics import cap_of, figures

SEED = "seed"
UNSET = "-"
_SEE_SUMMARY = "its summary.json says why. An error message can quote a record, so it is left out here."


@dataclass(frozen=True)
class Run:
    """One run's config, metrics and summary, as read from its folder."""

    folder: Path
    identity: Identity
    config: dict[str, Any]
    metrics: list[dict[str, Any]]
    summary: dict[str, Any]
    inputs: dict[str, str]
    """The fingerprints of its model and of each split's samples."""

    @classmethod
    def read(cls, path: Path) -> "Run":
        folder = RunFolder(path)
        identity = folder.identity()
        metrics = folder.metrics()
        config = folder.config()
        summary = (folder.summary() or {"status": "unfinished", "reason": None}) | figures(metrics, cap_of(config))
        starts = folder.starts()
        return cls(path, identity, config, metrics, summary, starts[-1]["inputs"] if starts else {})

    @property
    def cap(self) -> float | None:
        return cap_of(self.config)

    @property
    def name(self) -> str:
        return self.identity.name

    @property
    def choices(self) -> dict[str, str]:
        return self.identity.choices

    def without_text(self) -> "Run":
        """The run without the text of its data, which its settings, its name and an error message may hold."""
        identity = replace(self.identity, name=name_without_text(self.identity), overrides=[])
        summary = self.summary | ({"reason": _SEE_SUMMARY} if self.summary["status"] == "failed" else {})
        return replace(self, identity=identity, config=config_without_text(self.config), summary=summary)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The config by flat key. Callbacks only watch, so their settings are left out."""
        flat = flatten({name: section for name, section in self.config.items() if name != "callbacks"})
        return flat | ({"trainer.resume": None} if flat.get("trainer.resume") == "auto" else {})

    @property
    def has_ended(self) -> bool:
        """Whether it finished or was stopped, and so has neither failed nor is still running."""
        return self.summary["status"] in ("finished", "stopped")

    def setting(self, key: str) -> str:
        """Returns a config group's option, or a key's value as it would be typed."""
        value = self.choices.get(key, self.settings.get(key, UNSET))
        if value is None:
            return "null"
        return str(value).replace(", ", ",") if isinstance(value, list) else str(value)

    def owner(self, key: str) -> str | None:
        """Returns the config group option that defines `key`, if the key is a component's."""
        return self.choices.get(key.rpartition(".")[0].replace(".", "/"))

    def final(self, metric: str) -> float | None:
        """A metric's last value, if the run has ended."""
        return self.summary["final"].get(metric) if self.has_ended else None


@dataclass(frozen=True)
class SeedGroup:
    """Runs with the same settings, each with another seed. They are one row of a table, and one band of a chart."""

    runs: dict[int, Run]
    """By their numbers in the comparison."""

    @property
    def first(self) -> Run:
        return next(iter(self.runs.values()))

    @property
    def numbers(self) -> str:
        is_range = len(self.runs) > 2 and len(self.runs) == max(self.runs) - min(self.runs) + 1
        return f"{min(self.runs)}-{max(self.runs)}" if is_range else ",".join(map(str, self.runs))

    @property
    def status(self) -> str:
        counts = Counter(run.summary["status"] for run in self.runs.values())
        return ", ".join(f"{count} {status}" if len(counts) > 1 else status for status, count in counts.items())

    def finals(self, metric: str) -> dict[str, float]:
        """A metric's last values, by seed."""
        return {run.setting(SEED): value for run in self.runs.values() if (value := run.final(metric)) is not None}

    @property
    def ended(self) -> list[Run]:
        """The runs that count for the group's numbers: those that have ended, or all if none has."""
        return [run for run in self.runs.values() if run.has_ended] or list(self.runs.values())

    def mean(self, key: str) -> float | None:
        """The mean of an entry of the summaries."""
        return Estimate([run.summary[key] for run in self.ended if run.summary[key] is not None]).mean

    def per_step(self, key: str) -> float | None:
        """A count of the summaries, divided by the steps."""
        steps = sum(run.summary["steps"] for run in self.ended)
        return sum(run.summary[key] for run in self.ended) / steps if steps else None

    def series(self, metric: str) -> tuple[np.ndarray, np.ma.MaskedArray]:
        """The steps at which any run has the metric, and a row of values for each run, masked where it has none."""
        logs = [run.metrics for run in self.runs.values()]
        by_step = [{row["step"]: row[metric] for row in rows if row.get(metric) is not None} for rows in logs]
        steps = sorted(set().union(*by_step))
        values = np.array([[logged.get(step, np.nan) for step in steps] for logged in by_step], float)
        return np.array(steps, int), np.ma.masked_invalid(values)

    def minus(self, other: "SeedGroup", metric: str) -> Estimate:
        """The differences from another group's last values, seed by seed."""
        others = other.finals(metric)
        return Estimate([value - others[seed] for seed, value in self.finals(metric).items() if seed in others])


def group_by_seed(runs: Sequence[Run]) -> list[SeedGroup]:
    """Groups the runs that differ only in their seed. A run that repeats a seed starts a new group."""
    groups: list[SeedGroup] = []
    for number, run in enumerate(runs):
        fitting = (
            group
            for group in groups
            if group.first.settings | {SEED: None} == run.settings | {SEED: None}
            and all(other.setting(SEED) != run.setting(SEED) for other in group.runs.values())
        )
        if group := next(fitting, None):
            group.runs[number] = run
        else:
            groups.append(SeedGroup({number: run}))
    return groups
