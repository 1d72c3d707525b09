"""The training loop."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from framework.data.dataset import Dataset
from framework.data.store.batches import Batches
from framework.data.store.splits import SPLIT_NAMES
from framework.errors import Outage
from framework.model.hf.tokenizer import Tokenizer
from framework.optim.clipping import AdaptiveGradClipInfo
from framework.protocol.job import Interruption, InterruptionCheck
from framework.schedules.spans import Span
from framework.system import backlog
from framework.system.terminal import short_path
from framework.trainer.callback import Callback
from framework.trainer.evaluation import EvaluationTotals
from framework.trainer.model_handle import ModelHandle
from framework.trainer.reference import Reference
from framework.trainer.step import TrainingStep


class Trainer:
    """Drives a `TrainingStep` over the dataset, and is what callbacks see of a run.

    docs/extending.md lists what callbacks may use. `training_step` is internal.
    """

    def __init__(self, training_step: TrainingStep, callbacks: Mapping[str, Callback]) -> None:
        job = training_step.job
        self.training_step = training_step
        self.folder = job.folder.path
        self.config = job.config
        self.stored_config = job.stored_config
        self.total_steps = job.total_steps
        self.run = job.identity
        self.dataset = job.dataset or Dataset.empty(job.text_format)
        self.placement = job.ranks.placement
        self.ranks = [
            info | vars(device) for info, device in zip(training_step.engine.ranks, job.ranks.assignments, strict=True)
        ]
        self.checkpoints = training_step.checkpoints
        self.resumed = training_step.resumed
        self.microbatch_tokens = training_step.planner.microbatch_tokens
        self.model = ModelHandle(job, training_step.engine, self.checkpoints)
        self.metrics: dict[str, float] = {"step": 0}
        """This step's line of metrics.jsonl, to which callbacks may add."""
        self.results: dict[str, str] = {}
        """What the run leaves behind and where, for the last lines on the screen."""
        self.stop_reason: str | None = None
        self.interruption: InterruptionCheck = lambda: None
        """Tells whether a signal has asked the run to stop."""

        self._job = job
        self._named_callbacks = callbacks
        self._callbacks = list(callbacks.values())
        self._reference = Reference(training_step)
        self._summary: dict[str, Any] = {}  # filled in before the callbacks close
        if training_step.loaded_state:
            self._load_state(training_step.loaded_state)

    @property
    def step(self) -> int:
        """The number of steps taken."""
        return self.training_step.number

    @property
    def tokenizer(self) -> Tokenizer:
        """The `transformers` tokenizer, with the chat template that the run trains with."""
        return self._job.tokenizer

    @cached_property
    def _batches(self) -> Batches:
        settings = self._job.settings
        return Batches(
            self.dataset.splits["train"],
            settings.trainer.batch_size,
            settings.seed,
            settings.data.shuffle,
            settings.data.corrupt_steps,
            self._job.ranks.source.architecture.vocab_size,
        )

    def fit(self, interruption: InterruptionCheck) -> Interruption | None:
        """Trains to the end. At an interruption, which it returns, it saves after the current step and does no more."""
        self.interruption = interruption
        with contextlib.ExitStack() as closing:
            with self._writing_summary():
                interrupted = self._complete_reference()
                has_begun = not interrupted
                if has_begun:
                    for callback in self._callbacks:
                        closing.callback(callback.close, self, self._summary)
                        callback.before_training(self)
                    interrupted = self._train()
            if newest := self.checkpoints.newest():
                self.results["Checkpoint"] = short_path(newest)
            if has_begun:  # Otherwise nothing was saved, and the run may still need its emergency checkpoint.
                self.checkpoints.close()
            self.training_step.engine.shutdown()
        return interrupted

    def save(self, in_background: bool = False) -> None:
        """Writes a checkpoint of this step, unless there is one."""
        for callback in self._callbacks:
            callback.before_saving(self)
        self.training_step.save(self._state(), in_background)

    def stop(self, reason: str) -> None:
        """Ends the run after this step, as `stopped`. It is still evaluated and exported."""
        self.stop_reason = self.stop_reason or reason

    def write_file(self, name: str, content: bytes, private: bool = True) -> None:
        """Replaces a small file in the run folder atomically. On a full disk, it waits in memory for room.

        Unless it is known to hold no text from the data, leave it `private`: for its owner alone.
        """
        backlog.write(self.folder / name, content, private)

    def evaluate(self, part: str) -> float | None:
        """The loss on `train`, `val`, `test` or `val/NAME`, if the run has that split."""
        return self._metrics_of(part, named_sets=[]).get(f"{part}/loss")

    def evaluation_metrics(self, part: str) -> dict[str, float]:
        """All the metrics of a split and of its named sets, by the names under which they are logged."""
        return self._metrics_of(part, [name for name in self.dataset.splits if name.startswith(f"{part}/")])

    def generate(self, prompts: Sequence[Sequence[int]], max_tokens: int, **options: Any) -> list[list[int]]:
        """The answers to these token ids. It takes the options of `TrainingStep.sample`."""
        return [answer.tokens for answer in self.training_step.sample(prompts, max_tokens, **options)]

    def trace(self) -> list[Span]:
        """What each rank did and waited for in the latest step, by the leader's clock."""
        return self.training_step.engine.trace()

    def communication_dtype(self, parameter: str) -> torch.dtype:
        """The dtype in which a parameter's gradient is reduced. Its name is Hugging Face's or Megatron's."""
        return self.training_step.engine.communication_dtype(parameter)

    def _complete_reference(self) -> Interruption | None:
        """After an interruption here no callback fires, not even for the checkpoint's line of metrics."""
        if not self.dataset.splits:
            return None
        steps = range(self.step + 1, self.total_steps + 1)
        if interrupted := self._reference.complete(self.dataset, self._batches, steps, self.interruption):
            self.stop_reason = interrupted.reason
            self._callbacks = []
            self._log_metrics()
        elif self._reference.seconds:
            self.metrics["perf/reference_seconds"] = self._reference.seconds
        return interrupted

    def _train(self) -> Interruption | None:
        if self.resumed.is_emergency:
            self._after_step()
        self.training_step.clock.lap()
        interrupted = self._take_steps()
        if interrupted:
            if self.total_steps:
                self.save()
            self.stop_reason = interrupted.reason
        else:
            for callback in self._callbacks:
                callback.after_training(self)
        self.checkpoints.finish()
        self._log_metrics()
        if not interrupted:
            self.checkpoints.take_from_cloud()
        return interrupted

    def _take_steps(self) -> Interruption | None:
        interrupted = self.interruption()
        while not interrupted and self.step < self.total_steps and not self.stop_reason:
            self._log_metrics()
            self._optim_step(self._forward_backward())
            interrupted = self.interruption()
        return interrupted

    def _forward_backward(self) -> dict[str, float]:
        """Computes the next step's gradients. Returns any metrics that the step itself does not know."""
        self.training_step.forward_backward(self._reference.added_to(self._batches[self.step + 1]))
        return {}

    def _optim_step(self, more_metrics: Mapping[str, float]) -> AdaptiveGradClipInfo:
        step = self.training_step
        clip = step.optim_step()
        step.metrics |= more_metrics
        self.metrics = step.metrics
        if reason := step.policy.stop_reason():
            self.stop(reason)
        if self._job.ranks.saves_on_failure:
            self.checkpoints.prepare_emergency_save(step.state_dict() | self._state())
        self._after_step()
        return clip

    def _after_step(self) -> None:
        self.checkpoints.poll()
        for callback in self._callbacks:
            callback.after_step(self)

    def _metrics_of(self, split: str, named_sets: list[str]) -> dict[str, float]:
        """The metrics of a split and of these of its sets. If they make it up, no sample is evaluated twice."""
        splits = self.dataset.splits
        if split.partition("/")[0] not in SPLIT_NAMES:
            raise ValueError(f"There is no split {split!r}, only {', '.join(SPLIT_NAMES)}.")
        if split not in splits:
            return {}
        with self.training_step.clock.paused():
            totals = {name: self._evaluate(name) for name in named_sets}
            is_covered = sum(len(splits[name]) for name in named_sets) == len(splits[split])
            whole = sum(totals.values(), EvaluationTotals()) if is_covered else self._evaluate(split)
        objective = self._job.objective.for_evaluation()
        return {
            f"{name}/{metric}": value
            for name, each in {split: whole, **totals}.items()
            for metric, value in each.metrics(objective).items()
        }

    def _evaluate(self, split: str) -> EvaluationTotals:
        samples = self.dataset.splits[split]
        totals = EvaluationTotals()
        for numbers in self.training_step.planner.rounds(samples.lengths):
            for callback in self._callbacks:
                callback.during_evaluation(self, split, numbers.start, len(samples))
            totals += self.training_step.evaluate(self._reference.added_to([samples[number] for number in numbers]))
        return totals

    def _state(self) -> dict[str, Any]:
        """What a checkpoint keeps of the loop. The position in the data follows from the step."""
        return {
            "metrics": self.metrics,
            "stop_reason": self.stop_reason,
            "callbacks": {name: callback.state_dict() for name, callback in self._named_callbacks.items()},
        }

    def _load_state(self, state: Mapping[str, Any]) -> None:
        self.metrics = dict(state["metrics"])
        self.stop_reason = state["stop_reason"]
        for name, callback in self._named_callbacks.items():
            if remembered := state["callbacks"].get(name):
                callback.load_state_dict(remembered)

    def _log_metrics(self) -> None:
        metrics = self.metrics
        self.metrics = {}
        if len(metrics) > 1:
            self._job.folder.append_metrics(metrics)
            for callback in self._callbacks:
                callback.on_metrics(self, metrics)

    @contextlib.contextmanager
    def _writing_summary(self) -> Iterator[None]:
        """Leaves summary.json behind, however the run ends."""
        folder = self._job.folder
        data = self.dataset.summary() if self.dataset.splits else None
        try:
            yield
        except BaseException as error:
            with contextlib.suppress(Exception):
                self._log_metrics()
            self._summary |= folder.write_summary(
                "stopped" if isinstance(error, Outage) else "failed", str(error), data
            )
            raise
        status = "stopped" if self.stop_reason else "finished"
        exported_step = (self.model.exported_step or self.step) if self.model.exports else None
        self._summary |= folder.write_summary(status, self.stop_reason, data, self.model.exports, exported_step)
