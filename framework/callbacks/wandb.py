from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from framework.config.settings import flatten
from framework.reports.tracking import Tracker, WandbSettings
from framework.runs import exit_codes
from framework.runs.data_text import config_without_text, name_without_text
from framework.runs.folder import RunFolder
from framework.trainer.callback import Callback

if TYPE_CHECKING:
    from framework.trainer.trainer import Trainer

_SUMMARIES = {
    "val/loss": "last,min",
    "val/token_accuracy": "last,max",
    "val/score": "last,max",
    "clip/max_grad_norm": "last,mean,max",
    "clip/clip_coef": "last,max",
    "perf/tokens_per_second": "mean",
    "perf/mfu": "mean",
    "perf/step_seconds": "mean",
}


@dataclass
class Wandb(WandbSettings, Callback):
    """Sends W&B the settings and the lines of metrics.jsonl. It sends text from the data only if asked."""

    _tracker = None
    _id = None

    def state_dict(self) -> dict[str, Any]:
        return {"id": self._id}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._id = state["id"]

    def before_training(self, trainer: Trainer) -> None:
        identity = trainer.run
        name = identity.name if self.samples else name_without_text(identity)
        settings = trainer.stored_config if self.samples else config_without_text(trainer.stored_config)
        if self._id is None or trainer.resumed.is_fork:
            self._id = identity.id
        named = replace(self, name=self.name or name, group=self.group or identity.sweep)
        # W&B draws the runs that share a value as one band, once they are grouped by its key.
        variant = " ".join(word for word in name.split() if not word.startswith("seed="))
        config = flatten(settings) | identity.choices | ({"variant": variant} if identity.sweep else {})
        self._tracker = Tracker(named, trainer.folder, "train", config, self._id)
        self._tracker.submit(lambda run: [run.define_metric(key, summary=each) for key, each in _SUMMARIES.items()])

    def on_metrics(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        if self._tracker and metrics["step"] > trainer.resumed.last_logged_step:  # W&B takes no step twice.
            row = dict(metrics)
            self._tracker.submit(lambda run: run.log(row, step=int(row["step"]), commit=True))

    def close(self, trainer: Trainer, summary: Mapping[str, Any]) -> None:
        if self._tracker is None:
            return
        # The reason for a failure is not sent: an error message can quote a sample.
        keys = "status", "steps", "clipped_steps", "dropped_steps", "clipped_share", "dropped_share", "spike_score"
        shared = {key: summary[key] for key in (*keys, "capped_steps", "caught_steps", "clipped_tensors")}
        rows = RunFolder(trainer.folder).samples()
        if self.samples and rows:
            shared["samples"] = rows
        self._tracker.submit(lambda run: run.summary.update(shared))
        if where := self._tracker.finish(exit_codes.of_status(summary["status"])):
            trainer.results["W&B"] = where
