from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from framework.config.settings import Count
from framework.data.store.splits import split_name
from framework.protocol.job import ELSEWHERE
from framework.reports.tables import counted, number, placement_table, table
from framework.runs.metrics import cap_of, was_capped, was_caught, was_dropped
from framework.system.terminal import console, printable, short_path
from framework.trainer.callback import Callback
from framework.trainer.job import OPEN_ENDED

if TYPE_CHECKING:
    from framework.trainer.trainer import Trainer


class Console(Callback):
    """Prints the layers of each rank, the progress, and the results."""

    def __init__(self, every: Count) -> None:
        self._every = every
        self._console = console()
        columns = (BarColumn(bar_width=None), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
        self._bar = Progress(
            *columns, console=self._console, refresh_per_second=2, disable=not self._console.is_terminal
        )
        self._task = self._bar.add_task("starting", total=None)
        self._steps_taken = 0
        self._seconds_stepping = 0.0
        self._step_line = ""

    def before_training(self, trainer: Trainer) -> None:
        say = self._console.print
        say(printable(f"Model  {trainer.model.name}"))
        if trainer.dataset.splits:
            self._describe_data(trainer)
        else:  # The terminal belongs to the user's loop.
            self._bar.disable = True
            say(f"Steps  {_length_of_own_loop(trainer.total_steps)}\n")
        blocks = trainer.placement.grid.blocks
        columns = {
            "device": [_devices([trainer.ranks[rank] for rank in block.ranks]) for block in blocks],
            "precision": [trainer.ranks[block.first]["precision"] for block in blocks],
        }
        say(placement_table(trainer.placement, columns), "")
        self._started = time.monotonic()
        self._bar.update(self._task, total=trainer.total_steps or None, completed=trainer.step)
        self._bar.start()

    def _describe_data(self, trainer: Trainer) -> None:
        say = self._console.print
        samples, data_format = trainer.dataset.describe()
        say(printable(f"Data   {samples}\n       {data_format}"))
        for files in trainer.dataset.describe_files():
            say(printable(f"       {files}"))
        for warning in trainer.dataset.warnings():
            say(printable(f"       {warning}"), style="yellow")
        is_auto = trainer.config["parallelism"]["microbatches"] == "auto"
        packing = f", in microbatches of up to about {trainer.microbatch_tokens:,} tokens" if is_auto else ""
        rollouts = trainer.dataset.rollouts
        unit = f"prompts with {rollouts.answers} answers each" if rollouts else "samples"
        say(f"Steps  {trainer.total_steps:,} of {trainer.config['trainer']['batch_size']} {unit}{packing}\n")

    def after_step(self, trainer: Trainer) -> None:
        metrics = trainer.metrics
        step = trainer.step
        self._steps_taken += 1
        self._seconds_stepping += metrics["perf/step_seconds"] + metrics.get("perf/sampling_seconds", 0)
        reward = f"reward {metrics['train/reward']:.3f}  " if "train/reward" in metrics else ""
        self._step_line = (
            f"{reward}loss {metrics['train/loss']:.3f}  norm {metrics['clip/max_grad_norm']:.3g}  "
            f"threshold {number(metrics.get('clip/max_norm'), '.3g')}  "
            f"{metrics['perf/tokens_per_second']:,.0f} tokens/s"
        )
        if trainer.dataset.splits:
            left = timedelta(seconds=round(self._seconds_stepping / self._steps_taken * (trainer.total_steps - step)))
            self._step_line += f"  {str(left).removeprefix('0:')} left"
        self._bar.update(self._task, completed=step, description=self._step_line)
        cap = cap_of(trainer.config)
        events = {
            "dropped": was_dropped(metrics),
            "caught": was_caught(metrics, cap),
            "skipped: the loss scale was too high": metrics.get("precision/overflow"),
        }
        notes = [event for event, happened in events.items() if happened]
        if self._bar.disable and (step % self._every == 0 or notes or step == trainer.total_steps):
            notes += ["capped"] if was_capped(metrics, cap) else []
            self._console.print("  ".join([_position(trainer), self._step_line, *notes]))

    def during_evaluation(self, trainer: Trainer, part: str, done: int, total: int) -> None:
        line = f"evaluating: {done:,} of {total:,} {split_name(part)} samples"
        self._bar.update(self._task, description=line)
        if done and not self._console.is_terminal:
            self._console.print(line)

    def on_metrics(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        own = {name.removeprefix("val/"): value for name, value in metrics.items() if name.startswith("val/")}
        own = _without_duplicates(own)
        if own and trainer.step < trainer.total_steps:
            shown = {name.removesuffix("/loss"): own[name] for name in own if "/" not in name or name.endswith("/loss")}
            values = "  ".join(f"{name.replace('_', ' ')} {number(value, '.3f')}" for name, value in shown.items())
            self._console.print(printable(f"{_position(trainer)}  validation {values}"))

    def close(self, trainer: Trainer, summary: Mapping[str, Any]) -> None:
        if not self._bar.disable:
            self._bar.update(self._task, description=self._step_line)
            self._bar.stop()
        say = self._console.print
        if summary["status"] != "failed":
            say("")
            for each in _results(summary, list(trainer.dataset.splits)):
                say(each, "")
            line = (
                f"{summary['status'].capitalize()} after {summary['steps']:,} steps in "
                f"{timedelta(seconds=round(time.monotonic() - self._started))}: {summary['capped_steps']:,} capped, "
                f"{summary['caught_steps']:,} caught by a moving threshold, {summary['dropped_steps']:,} dropped"
            )
            if summary["overflowed_steps"]:
                line += f", {summary['overflowed_steps']:,} skipped for an overflow"
            if summary["clipped_tensors"]:
                line += f". Single tensors were clipped {summary['clipped_tensors']:,} times"
            say(f"{line}.")
        for name, where in {"Run folder": short_path(trainer.folder), **trainer.results}.items():
            say(printable(f"{name:<11} {where}"))


def _position(trainer: Trainer) -> str:
    return f"step {trainer.step}" + ("" if trainer.total_steps == OPEN_ENDED else f"/{trainer.total_steps}")


def _length_of_own_loop(steps: int) -> str:
    if steps == OPEN_ENDED:
        return "from your own loop, at a constant optimizer.lr. For the learning-rate schedule, set trainer.steps."
    return f"up to {steps:,}, from your own loop"


def _results(summary: Mapping[str, Any], splits: Sequence[str]) -> Iterator[Table]:
    """Yields a table of each split's loss before and after training, and one of the other validation metrics."""
    logged = _without_duplicates(summary["initial"] | summary["final"])
    losses = {split_name(split): f"{split}/loss" for split in splits if split != "train" and f"{split}/loss" in logged}
    others = {name: name for name in logged if name.startswith("val/") and name not in losses.values()}
    for title, metrics in {"loss": losses, "metric": others}.items():
        rows = [
            [label, *(number(summary[when].get(metric), ".3f") for when in ("initial", "final"))]
            for label, metric in metrics.items()
        ]
        if rows:
            yield table([title, "before", "after"], rows)


def _without_duplicates(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out each cross-entropy that equals its loss."""
    kept = dict(metrics)
    for name in (name for name in metrics if "cross_entropy" in name):
        if math.isclose(metrics[name] or 0, metrics.get(name.replace("cross_entropy", "loss")) or 0):
            del kept[name]
    return kept


def _devices(ranks: Sequence[Mapping[str, Any]]) -> str:
    devices = dict.fromkeys(rank["device"] for rank in ranks)
    threads = max(rank["threads"] for rank in ranks)
    return ELSEWHERE if ELSEWHERE in devices else f"{' '.join(devices)}, {counted(threads, 'thread')}"
