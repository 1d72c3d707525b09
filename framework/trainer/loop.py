"""The one training loop. It runs on the leader."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from framework.components import build
from framework.data.batches import Batches
from framework.optim.clipping import AdaptiveGradClipInfo, ClipPolicy
from framework.optim.loss_scale import LossScaler
from framework.optim.lr_schedules import LrSchedule
from framework.trainer.callback import Callback
from framework.trainer.dispatcher import Dispatcher
from framework.trainer.engine import Engine
from framework.trainer.job import Job


class Trainer:
    def __init__(self, job: Job, engine: Engine, callbacks: Sequence[Callback]) -> None:
        self.job, self.engine, self.dispatcher = job, engine, Dispatcher(job, engine.link)
        self.folder, self.config, self.total_steps = job.folder.path, job.config, job.total_steps
        self.step = 0
        """The number of steps taken."""
        self.metrics: dict[str, float] = {"step": 0}
        """This step's line of metrics.jsonl, to which callbacks may add."""
        self.results: dict[str, str] = {}
        """What the run leaves behind and where, for the last lines on the screen."""
        self.stop_reason: str | None = None

        settings = job.settings
        self._policy = build(ClipPolicy, settings.optimizer.clip, "optimizer.clip")
        self._lr_schedule = build(LrSchedule, settings.optimizer.lr_schedule, "optimizer.lr_schedule")
        self._scaler = LossScaler(settings.precision)
        self._callbacks = callbacks
        self._batches = Batches(
            job.dataset.parts["train"],
            settings.trainer.batch_size,
            settings.seed,
            settings.data.shuffle,
            settings.data.corrupt_steps,
            job.ranks.source.architecture.vocab_size,
        )
        self._summary: dict[str, Any] = {}  # filled in before the callbacks close

    def fit(self) -> None:
        with contextlib.ExitStack() as closing, self._summarising():
            for callback in self._callbacks:
                closing.callback(callback.close, self, self._summary)
                callback.before_training(self)
            while self.step < self.total_steps and self.stop_reason is None:
                self._publish()
                self._train_step()
                for callback in self._callbacks:
                    callback.after_step(self)
            for callback in self._callbacks:
                callback.after_training(self)
            self._publish()
            self.engine.stop()

    def stop(self, reason: str) -> None:
        """Ends the run after this step, as `stopped`. It is still evaluated and exported."""
        self.stop_reason = self.stop_reason or reason

    def evaluate(self, part: str) -> float | None:
        """The mean loss per supervised token of `train`, `val` or `test`, if the run has that part."""
        if (samples := self.job.dataset.parts.get(part)) is None:
            return None
        loss, done = 0.0, 0
        for packed, count in self.dispatcher.evaluation_rounds(samples):
            for callback in self._callbacks:
                callback.during_evaluation(self, part, done, len(samples))
            loss += self.engine.evaluate(self.step, packed)
            done += count
        return loss / samples.supervised_tokens

    def communication_dtype(self, parameter: str) -> torch.dtype:
        """In which the gradient of a parameter travels between replicas. Its name is Hugging Face's or ours."""
        for name, dtype in self.engine.wire_dtypes().items():
            if parameter in (name, *self.job.ranks.source.family.tensor_names(name)):
                return dtype
        raise KeyError(f"The model has no parameter {parameter}.")

    def _train_step(self) -> None:
        step, started, link_bytes = self.step + 1, time.perf_counter(), self.engine.link_bytes
        packed, order = self.dispatcher.plan(self._batches[step])
        report = self.engine.step(step, packed, order, self._policy.norm_type, self._scaler.scale)
        norm = report.grad_norm
        clip = AdaptiveGradClipInfo(norm) if self._scaler.overflowed(norm) else self._policy.decide(norm)
        lr = self.engine.peak_lr * self._lr_schedule.factor(step, self.total_steps)
        self.engine.apply(lr, clip.clip_coef * self._scaler.scale, dropped=clip.zero_grad_flag)

        seconds, tokens = time.perf_counter() - started, len(packed.tokens)
        self.dispatcher.observe(report.seconds, tokens)
        self.step = step
        self.metrics = {
            "step": step,
            "train/loss": report.loss_sum / packed.supervised_tokens,
            "train/lr": lr,
            "train/tokens": tokens,
            "train/supervised_tokens": packed.supervised_tokens,
            "perf/step_seconds": seconds,
            "perf/tokens_per_second": tokens / seconds,
            **replace(clip, weight_norm=report.weight_norm, num_zero_grad=report.zero_gradients).metrics(),
            **self._scaler.update(norm),
        }
        if self.job.ranks.placement.topology.has_link:
            self.metrics["link/bytes"] = self.engine.link_bytes - link_bytes
        if reason := self._policy.stop_reason():
            self.stop(reason)

    def _publish(self) -> None:
        metrics, self.metrics = self.metrics, {}
        if len(metrics) > 1:
            self.job.folder.append_metrics(metrics)
            for callback in self._callbacks:
                callback.on_metrics(self, metrics)

    @contextlib.contextmanager
    def _summarising(self) -> Iterator[None]:
        """Leaves summary.json behind, however the run ends."""
        folder, data = self.job.folder, self.job.dataset.summary()
        try:
            yield
        except BaseException as error:
            if len(self.metrics) > 1:
                folder.append_metrics(self.metrics)
            self._summary |= folder.write_summary("failed", str(error), data)
            raise
        self._summary |= folder.write_summary("stopped" if self.stop_reason else "finished", self.stop_reason, data)
