from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from framework.reports.tracking import WandbSettings, end_run, start_run
from framework.runs import exit_codes
from framework.runs.folder import RunFolder
from framework.settings import flatten
from framework.system.terminal import print_warning
from framework.trainer.callback import Callback

if TYPE_CHECKING:
    from framework.trainer.trainer import Trainer

_SUMMARIES = {
    "val/loss": "last,min",
    "clip/max_grad_norm": "last,mean,max",
    "clip/clip_coef": "last,max",
    "perf/tokens_per_second": "mean",
    "perf/mfu": "mean",
    "perf/step_seconds": "mean",
}


@dataclass
class Wandb(WandbSettings, Callback):
    """Sends W&B the settings and the lines of metrics.jsonl. It sends no console output, and samples only if asked."""

    _run = None
    _id = None

    def state_dict(self) -> dict[str, Any]:
        return {"id": self._id}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._id = state["id"]

    def before_training(self, trainer: Trainer) -> None:
        identity = trainer.run
        if self._id is None or trainer.resumed.is_fork:
            self._id = identity.id
        named = replace(self, name=self.name or identity.name, group=self.group or identity.sweep)
        self._run = start_run(named, trainer.folder, "train", flatten(trainer.config) | identity.choices, self._id)
        for metric, summary in _SUMMARIES.items():
            self._run.define_metric(metric, summary=summary)

    def on_metrics(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        if self._run is not None and metrics["step"] > trainer.resumed.last_logged_step:  # W&B takes no step twice.
            with self._giving_up_on_failure():
                self._run.log(dict(metrics), step=int(metrics["step"]), commit=True)

    def close(self, trainer: Trainer, summary: Mapping[str, Any]) -> None:
        if self._run is None:
            return
        with self._giving_up_on_failure():
            # A failure's reason stays at home: an error message can quote a sample.
            self._run.summary.update(
                {key: summary[key] for key in ("status", "steps", "clipped_steps", "dropped_steps")}
            )
            if self.samples and (rows := RunFolder(trainer.folder).samples()):
                self._run.summary["samples"] = rows
            if where := end_run(self._run, exit_codes.of_status(summary["status"])):
                trainer.results["W&B"] = where

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        """Turns W&B's errors into a warning. Its helper dies of Slurm's signal to a job, which has yet to save."""
        try:
            yield
        except Exception as error:
            self._run = None
            print_warning(f"W&B has failed, so the rest is in metrics.jsonl only: {error!r}")
