"""A sweep keeps the export of its best job so far, and of any that it cannot rank."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from framework.errors import UserError
from framework.reports.metrics import ShownMetrics
from framework.reports.run import Run
from framework.runs.folder import RunFolder
from framework.runs.metrics import figures
from framework.runs.monitor import Monitor
from framework.settings import flatten


def is_best_so_far(folder: Path, last_metrics: Mapping[str, float]) -> bool:
    """Whether a job that is about to end with these metrics can be judged, and no other's export beats it."""
    own = Run.read(folder)
    rows = [*own.metrics, dict(last_metrics)]
    own = replace(own, metrics=rows, summary=own.summary | figures(rows) | {"status": "finished"})
    sweep = next((each for each in folder.parents if each.name == own.identity.sweep), folder.parent)
    rivals = [run for run in exporting_jobs(sweep) if run.folder != folder]
    return own.final(ShownMetrics.of([own]).judged) is not None and not _is_beaten(own, rivals)


def remove_beaten_exports(sweep: Path) -> None:
    """It leaves alone those that `in_sweeps` has asked for."""
    with FileLock(sweep / ".exports.lock"):
        runs = exporting_jobs(sweep)
        for run in runs:
            if flatten(run.config).get("callbacks.export.in_sweeps") is False and _is_beaten(run, runs):
                RunFolder(run.folder).remove_exports()


def exporting_jobs(sweep: Path) -> list[Run]:
    runs = []
    for file in sorted(sweep.rglob("run.json")):
        with contextlib.suppress(UserError):
            if (RunFolder(file.parent).summary() or {}).get("exports"):
                runs.append(Run.read(file.parent))
    return [run for run in runs if run.identity.sweep == sweep.name]


def _is_beaten(run: Run, others: Sequence[Run]) -> bool:
    """Of two that are equal, the first to have ended stays."""
    for other in (other for other in others if other is not run):
        metrics = ShownMetrics.of([run, other])
        own, theirs = run.final(metrics.judged), other.final(metrics.judged)
        if own is not None and theirs is not None and metrics.mode and not metrics.obstacle:
            is_tie_lost = own == theirs and not run.summary.get("exports")
            if is_tie_lost or Monitor(metrics.judged, metrics.mode).beats(theirs, own):
                return True
    return False
