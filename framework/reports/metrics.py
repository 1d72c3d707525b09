"""Chooses the metrics that a comparison shows, and the one by which it ranks the runs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from framework.config.settings import flatten
from framework.errors import UserError
from framework.reports.run import Run
from framework.runs.monitor import Mode, Monitor, usual_mode

LOSS = "val/loss"
CROSS_ENTROPY = "val/cross_entropy"
_USUAL = "val/score", "val/reward", "val/reward_accuracy"
_OF_TOKENS = "/cross_entropy", "/token_accuracy"


@dataclass(frozen=True)
class ShownMetrics:
    """The metrics of a comparison's table and charts."""

    columns: Sequence[str] = (LOSS,)
    charts: Sequence[str] = ("train/loss",)
    judged: str = LOSS
    """The metric by which runs are ranked."""
    mode: Literal["min", "max"] | None = "min"
    """Whether that is better low or high, if it is known."""
    obstacle: str | None = None
    """Why it does not mean the same in all the runs, if it does not."""

    @classmethod
    def of(cls, runs: Sequence[Run], chosen: Sequence[str] = (), mode: Mode = "auto") -> "ShownMetrics":
        """Chooses them. Runs are ranked by the first `chosen` metric, or else by the one that they all monitor."""
        logged = {name for run in runs for row in run.metrics for name in row} - {"step"}
        if unknown := [name for name in chosen if name not in logged]:
            raise UserError(f"None of these runs has logged {unknown[0]}. They have: {', '.join(sorted(logged))}.")
        monitors = {Monitor.of_config(run.config) for run in runs}
        monitor = next((each for each in monitors if len(monitors) == 1 and each.metric in logged), Monitor())
        if _objectives_differ(runs, monitor.metric) and CROSS_ENTROPY in logged:
            monitor = Monitor(CROSS_ENTROPY)
        judged = chosen[0] if chosen else monitor.metric
        asked = [name for run in runs for name in flatten(run.config).get("callbacks.report.metrics", ())]
        columns = [name for name in dict.fromkeys([LOSS, judged, *chosen, *asked, *_USUAL]) if name in {LOSS, *logged}]
        charts = [
            name
            for name in dict.fromkeys([*columns, "val/token_accuracy", "train/reward"])
            if name in logged - {"train/loss"}
        ]
        usual = monitor.mode if judged == monitor.metric else usual_mode(judged)
        return cls(columns, ["train/loss", *charts], judged, usual if mode == "auto" else mode, _obstacle(runs, judged))

    def verdict(self, is_lower: bool) -> str:
        """Describes a significant difference from the baseline in one word."""
        if self.mode is None:
            return "lower" if is_lower else "higher"
        return "better" if is_lower == (self.mode == "min") else "worse"


def depends_on_objective(metric: str) -> bool:
    """Whether a metric's scale depends on the objective. The loss does, and so do DPO's rewards."""
    return metric.endswith(("/loss", "_margin", "_reward"))


def _objectives_differ(runs: Sequence[Run], metric: str) -> bool:
    """Whether the runs' objectives define `metric` differently. SFT always evaluates the plain cross-entropy."""
    objectives = [run.config["objective"] for run in runs if run.summary["final"]]
    if all(each["_target_"] == "framework.objectives.Sft" for each in objectives) and not metric.startswith("train/"):
        return False
    return depends_on_objective(metric) and any(each != objectives[0] for each in objectives)


def _obstacle(runs: Sequence[Run], judged: str) -> str | None:
    if _objectives_differ(runs, judged):
        return f"their objectives define {judged} differently. --metric can name one that they share"
    split = judged.partition("/")[0]
    samples = defaultdict(set)
    for run in (run for run in runs if split in run.inputs):  # Pairs have a fingerprint of their own.
        samples[run.choices["objective"]].add(run.inputs[split])
    if all(len(each) == 1 for each in samples.values()):
        return None
    if depends_on_objective(judged) or judged.endswith(_OF_TOKENS):
        return f"{judged} is measured on different tokens, since their data, templates or tokenizers differ"
    sources = {str(run.settings.get(f"data.{split}_path") or run.settings.get("data.path")) for run in runs}
    return f"{judged} is measured on different data" if len(sources) > 1 else None
