"""Reads run folders, and works out how the runs differ in their settings and in their results."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from framework.config.settings import flatten
from framework.errors import UserError
from framework.reports.finding import finding
from framework.reports.intervals import CONFIDENCE, Estimate
from framework.reports.metrics import ShownMetrics
from framework.reports.run import SEED, UNSET, Run, SeedGroup, group_by_seed
from framework.reports.tables import counted, number
from framework.runs.folder import RunFolder
from framework.runs.monitor import Mode

_USUAL_BASELINES = ("optimizer/clip", "fixed"), ("optimizer.clip.ema_decay", "0")
_MAX_PAIRS = 6
_PER_STEP = {
    "capped": "capped_steps",
    "caught": "caught_steps",
    "tensors": "clipped_tensors",
    "dropped": "dropped_steps",
}


@dataclass(frozen=True)
class Comparison:
    """Several runs side by side: the settings in which they differ, and a table of their results."""

    runs: Sequence[Run]
    chosen_baseline: tuple[str, str] | None = None
    """A key and its value."""
    metrics: ShownMetrics = field(default_factory=ShownMetrics)

    @classmethod
    def of(
        cls, paths: Iterable[Path], baseline: str | None = None, metrics: Sequence[str] = (), mode: Mode = "auto"
    ) -> "Comparison":
        """Reads the runs at `paths`, each of which is a run folder or has some below it."""
        folders: dict[Path, Path] = {}
        for path in paths:
            candidates = sorted((file.parent for file in path.rglob("run.json")), key=_natural_sort_key)
            found = [folder for folder in candidates if RunFolder(folder).has_run]
            if not found:
                raise UserError(f"{path} is no run folder, and has none below it.")
            folders |= {folder.resolve(): folder for folder in found}
        key, _, value = (baseline or "").partition("=")
        runs = [Run.read(folder) for folder in folders.values()]
        comparison = cls(runs, (key, value) if baseline else None, ShownMetrics.of(runs, metrics, mode))
        offered = {f"{key}={run.setting(key)}": None for key in comparison.keys for run in comparison.runs}
        if baseline and baseline not in offered:
            raise UserError(
                f"--baseline {baseline} is none of the settings that differ: {', '.join(offered) or 'none'}."
            )
        return comparison

    def without_text(self) -> "Comparison":
        """The same comparison, with nothing of the data's text in it."""
        runs = [run.without_text() for run in self.runs]
        baseline = None
        if self.chosen_baseline:
            key, value = self.chosen_baseline
            baseline = key, runs[[run.setting(key) for run in self.runs].index(value)].setting(key)
        return Comparison(runs, baseline, self.metrics)

    def asks_for(self, key: str) -> bool:
        """Whether all runs have a setting on, such as `callbacks.report.data_text`."""
        return all(flatten(run.config).get(key) is True for run in self.runs)

    @cached_property
    def differences(self) -> list[str]:
        """The config groups and keys that differ, without the keys that differ only because their group does."""
        groups = dict.fromkeys(group for run in self.runs for group in run.choices)
        keys = dict.fromkeys(key for run in self.runs for key in run.settings if not key.endswith("._target_"))
        found: set[str] = set()
        for a, b in itertools.combinations(self.runs, 2):
            unequal = {key for key in [*groups, *keys] if a.setting(key) != b.setting(key)}
            shared = {key for key in a.settings.keys() & b.settings.keys() if a.owner(key) == b.owner(key)}
            found |= unequal & {*groups, *shared} or unequal  # A key that one run lacks counts if nothing else does.
        return [key for key in [*groups, *keys] if key in found]

    @cached_property
    def groups(self) -> list[SeedGroup]:
        return group_by_seed(self.runs)

    @property
    def has_seeds(self) -> bool:
        return len(self.groups) < len(self.runs)

    @cached_property
    def keys(self) -> list[str]:
        """The differences between the groups."""
        return [key for key in self.differences if key != SEED or not self.has_seeds]

    @cached_property
    def labels(self) -> list[str]:
        """A short name for each run, which starts with its number."""
        return [f"{index}: {_described(run, self.differences) or run.name}" for index, run in enumerate(self.runs)]

    @cached_property
    def group_labels(self) -> list[str]:
        if not self.has_seeds:
            return self.labels
        return [f"{self.name_of(group)} ({counted(len(group.runs), 'seed')})" for group in self.groups]

    def name_of(self, group: SeedGroup) -> str:
        return _described(group.first, self.keys) or ("all seeds" if len(group.runs) > 1 else group.first.name)

    @property
    def examples(self) -> list[tuple[str, Run]]:
        """The label and the run whose clipping is drawn for each group: its first that has taken a step."""
        firsts = (next((n for n, run in group.runs.items() if run.summary["steps"]), None) for group in self.groups)
        return [(self.labels[number], self.runs[number]) for number in firsts if number is not None]

    @cached_property
    def baseline(self) -> tuple[str, str] | None:
        """The setting that the others are compared with: the chosen one, or fixed clipping, or the first run's."""
        if self.chosen_baseline:
            return self.chosen_baseline
        for key, value in _USUAL_BASELINES:
            if key in self.keys and any(run.setting(key) == value for run in self.runs):
                return key, value
        return next(((key, self.runs[0].setting(key)) for key in self.keys if key != SEED), None)

    def gain(self, group: SeedGroup) -> Estimate:
        """A group's judged metric minus that of the baseline with the same other settings, paired by seed."""
        if self.baseline is None or self.metrics.obstacle or group.first.setting(self.baseline[0]) == self.baseline[1]:
            return Estimate([])
        key, value = self.baseline
        bases = [base for base in self.groups if base.first.setting(key) == value]
        for other in (other for other in self.keys if other != key):
            # A setting of the baseline's own option must match only if the baseline was run with several values of it.
            is_of_option = other.rpartition(".")[0].replace(".", "/") == key
            if not is_of_option or len({base.first.setting(other) for base in bases}) > 1:
                bases = [base for base in bases if base.first.setting(other) == group.first.setting(other)]
        return group.minus(bases[0], self.metrics.judged) if bases else Estimate([])

    @cached_property
    def values(self) -> list[dict[str, Any]]:
        """The numbers of each group's row."""
        rows = []
        for group in self.groups:
            finals = {metric: Estimate(list(group.finals(metric).values())) for metric in self.metrics.columns}
            gain = self.gain(group)
            low, high = gain.interval or (None, None)
            rows.append(
                {
                    "run": group.numbers if self.has_seeds else next(iter(group.runs)),
                    **({key: group.first.setting(key) for key in self.keys} or {"name": self.name_of(group)}),
                    "status": group.status,
                    "steps": group.mean("steps"),
                    **{metric: final.mean for metric, final in finals.items()},
                    **{key: group.mean(f"{key}_steps") for key in ("clipped", "dropped")},
                    "tokens/s": group.mean("tokens_per_second"),
                    "seeds": len(finals[self.metrics.judged].values),
                    **{f"{metric}_std": final.spread for metric, final in finals.items()},
                    **{"vs_baseline": gain.mean, "vs_baseline_low": low, "vs_baseline_high": high},
                    "verdict": _verdict(gain, self.metrics),
                    **{key: group.mean(key) for key in ("clipped_share", "dropped_share", "spike_score")},
                    **{f"{name}_per_step": group.per_step(key) for name, key in _PER_STEP.items()},
                }
            )
        return rows

    @property
    def header(self) -> list[str]:
        return list(self._cells[0])

    @property
    def rows(self) -> list[list[str]]:
        return [list(cells.values()) for cells in self._cells]

    @cached_property
    def _cells(self) -> list[dict[str, str]]:
        """The text of each group's row, by column."""
        has_gains = any(row["vs_baseline"] is not None for row in self.values)
        table = []
        for group, row in zip(self.groups, self.values, strict=True):
            cells = {key: str(row[key]) for key in ("run", *(self.keys or ["name"]), "status")}
            steps = sorted({run.summary["steps"] for run in group.ended})
            cells["steps"] = f"{steps[0]} to {steps[-1]}" if len(steps) > 1 else str(steps[0])
            for metric in self.metrics.columns:
                cells[metric] = _figure(row[metric])
                if (spread := row[f"{metric}_std"]) is not None:
                    cells[metric] += f" ± {_figure(spread)}"
            if self.has_seeds:
                of_all = f" of {len(group.runs)}" if row["seeds"] < len(group.runs) else ""
                cells["seeds"] = f"{row['seeds']}{of_all}"
            if has_gains:
                gain, low, high = (_figure(row[f"vs_baseline{part}"], "+") for part in ("", "_low", "_high"))
                cells["vs baseline"] = f"{gain} ({low} to {high}) {row['verdict']}" if row["verdict"] else gain
            for name in (name for name in _PER_STEP if any(each[f"{name}_per_step"] for each in self.values)):
                cells[name] = number(row[f"{name}_per_step"], ".1f" if name == "tensors" else ".1%")
            cells["spikes"] = number(row["spike_score"], ".1%")
            table.append(cells | {"tokens/s": number(row["tokens/s"], ",.0f")})
        return table

    @cached_property
    def finding(self) -> str | None:
        return finding(self)

    @property
    def notes(self) -> list[str]:
        """The notes under the table."""
        lines = [line for key in self.differences if (line := self._without_effect(key))]
        counts = [len(gain.values) for gain in map(self.gain, self.groups) if gain.values]
        if self.baseline and counts:
            judged = f", and the differences are in {self.metrics.judged}" if len(self.metrics.columns) > 1 else ""
            lines.append(f"The baseline is {'='.join(self.baseline)}{judged}.")
        if any(count > 1 for count in counts):
            lines[-1] += (
                f" Differences are paired by seed, and are noise if their {CONFIDENCE:.0%} interval holds zero."
            )
        stopped = (run for run in self.runs if run.summary["status"] == "stopped")
        if counts and any(run.final(self.metrics.judged) is not None for run in stopped):
            lines.append("A run that was stopped early counts with the values that it had then.")
        return lines

    @property
    def endings(self) -> list[str]:
        """The reasons why runs stopped or failed."""
        summaries = enumerate(run.summary for run in self.runs)
        return [
            f"Run {index} {summary['status']}: {summary['reason']}" for index, summary in summaries if summary["reason"]
        ]

    def _without_effect(self, key: str) -> str | None:
        """Reports the finished runs that differ in `key` alone and have the same losses."""
        others = [other for other in self.differences if other != key]
        pairs = [
            (i, j)
            for (i, a), (j, b) in itertools.combinations(enumerate(self.runs), 2)
            if a.setting(key) != b.setting(key) and all(a.setting(other) == b.setting(other) for other in others)
        ]
        finished = {index: _losses(run) for index, run in enumerate(self.runs) if run.summary["status"] == "finished"}
        same = [(i, j) for i, j in pairs if finished.get(i) and finished[i] == finished.get(j)]
        if not same:
            return None
        involved = sorted({index for pair in same for index in pair})
        is_all = same == pairs and len(involved) == len(self.runs)
        listed = ", ".join(f"{i} and {j}" for i, j in same[:_MAX_PAIRS])
        more = f", and in {counted(len(same) - _MAX_PAIRS, 'more pair')}" if len(same) > _MAX_PAIRS else ""
        where = "" if is_all else f" between runs {listed}{more}"
        untouched = not any(self.runs[index].summary["clipped_steps"] for index in involved)
        why = ", since no step was clipped" if untouched and key.replace("/", ".").startswith("optimizer.clip") else ""
        return f"{key} changed nothing{where}: the losses are the same at every step{why}."


def _figure(value: float | None, sign: str = "") -> str:
    """Four decimals suit a loss or a share, and not a learning rate or a count of bytes."""
    return number(value, f"{sign}.4f" if not value or 5e-5 <= abs(value) < 1e4 else f"{sign}.4g")


def _verdict(gain: Estimate, metrics: ShownMetrics) -> str | None:
    if gain.interval is None:
        return None
    low, high = gain.interval
    if high < 0 or low > 0:
        return metrics.verdict(is_lower=high < 0)
    return "noise" if any(gain.values) else "equal"


def _described(run: Run, keys: Sequence[str]) -> str:
    short = [key.replace("/", ".").rpartition(".")[2] for key in keys]
    names = short if len(set(short)) == len(short) else keys
    values = {name: run.setting(key) for name, key in zip(names, keys, strict=True)}
    return " ".join(f"{name}={value}" for name, value in values.items() if value != UNSET)


def _losses(run: Run) -> list[tuple[Any, ...]]:
    return [(row.get("train/loss"), row.get("val/loss"), row.get("test/loss")) for row in run.metrics]


def _natural_sort_key(path: Path) -> list[str]:
    """Sorts a sweep's job 10 after its job 9."""
    return [name.zfill(9) if name.isdigit() else name for name in path.parts]
