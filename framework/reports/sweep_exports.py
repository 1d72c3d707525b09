"""Keeps the export of a sweep's best job so far, and of each job that cannot be ranked against it."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from framework.config.settings import flatten
from framework.errors import UserError
from framework.reports.metrics import CROSS_ENTROPY, ShownMetrics, depends_on_objective
from framework.reports.run import Run
from framework.runs.folder import RunFolder
from framework.runs.metrics import figures
from framework.runs.monitor import Monitor


def is_best_so_far(folder: Path, last_metrics: Mapping[str, float], step: int) -> bool:
    """Whether a job that is about to export this step can be judged, and no other's export beats it."""
    own = Run.read(folder)
    rows = [*own.metrics, dict(last_metrics)]
    own = replace(own, metrics=rows, summary=own.summary | figures(rows) | {"exported_step": step})
    sweep = next((each for each in folder.parents if each.name == own.identity.sweep), folder.parent)
    rivals = [run for run in exporting_jobs(sweep) if run.folder != folder]
    is_judged = _exported_value(own, ShownMetrics.of([own]).judged) is not None
    return is_judged and not any(_beats(rival, own, None) for rival in rivals)


def remove_beaten_exports(sweep: Path, judged: str | None = None) -> None:
    """Deletes each export that another beats, unless `in_sweeps` keeps it. `judged` is a finished sweep's metric."""
    with FileLock(sweep / ".exports.lock"):
        runs = exporting_jobs(sweep)
        for run in (run for run in runs if flatten(run.config).get("callbacks.export.in_sweeps") is False):
            if any(_beats(other, run, judged) for other in runs if other is not run):
                RunFolder(run.folder).remove_exports()


def exporting_jobs(sweep: Path) -> list[Run]:
    runs = []
    for file in sorted(sweep.rglob("run.json")):
        with contextlib.suppress(UserError):
            if (RunFolder(file.parent).summary() or {}).get("exports"):
                runs.append(Run.read(file.parent))
    return [run for run in runs if run.identity.sweep == sweep.name]


def _beats(rival: Run, run: Run, judged: str | None) -> bool:
    """Whether `rival` is better. Until the sweep ends, the cross-entropy must agree, since it may yet rank the jobs."""
    if judged:
        return _beats_in(judged, rival, run)
    metric = ShownMetrics.of([rival, run]).judged
    if depends_on_objective(metric) and _exported_value(run, CROSS_ENTROPY) is not None:
        return _beats_in(metric, rival, run) and _beats_in(CROSS_ENTROPY, rival, run)
    return _beats_in(metric, rival, run)


def _beats_in(metric: str, rival: Run, run: Run) -> bool:
    """Whether `rival` is better in `metric`. Of two equal jobs, the one that ended first wins."""
    own = _exported_value(run, metric)
    theirs = _exported_value(rival, metric)
    if own is None or theirs is None:
        return False
    metrics = ShownMetrics.of([rival, run], [metric])
    if metrics.obstacle or not metrics.mode:
        return False
    return Monitor(metric, metrics.mode).beats(theirs, own) or (own == theirs and not run.summary.get("exports"))


def _exported_value(run: Run, metric: str) -> float | None:
    rows = (row for row in run.metrics if row["step"] == run.summary.get("exported_step"))
    return Monitor(metric).value({name: value for row in rows for name, value in row.items()})
