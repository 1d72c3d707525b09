"""The training loop."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from framework.config.components import build, checked
from framework.config.settings import Count, Sampling
from framework.data.store.batches import Batches
from framework.errors import Outage
from framework.model.hf.tokenizer import Tokenizer
from framework.optim.clipping import AdaptiveGradClipInfo, ClipPolicy, StepSummary
from framework.optim.clipping.decisions import checked_decision, decision_metrics
from framework.optim.loss_scale import LossScaler
from framework.optim.lr_schedules import LrSchedule, checked_factor
from framework.protocol.job import Interruption, InterruptionCheck
from framework.runs.tensor_log import TensorLog
from framework.schedules.spans import Span
from framework.system import backlog
from framework.system.terminal import short_path
from framework.trainer.callback import Callback
from framework.trainer.checkpoint_manager import CheckpointManager
from framework.trainer.clock import StepClock
from framework.trainer.engine import Engine
from framework.trainer.evaluation import Evaluator
from framework.trainer.generation import Generator
from framework.trainer.isolation import check_isolation
from framework.trainer.job import Job
from framework.trainer.model_handle import ModelHandle
from framework.trainer.reference import Reference
from framework.trainer.resume_state import resume_from
from framework.trainer.step_planner import StepPlanner
from framework.trainer.throughput import throughput_metrics


class Trainer:
    """Runs the training loop on the leader, and is what callbacks see of a run.

    Each step takes a batch, has the ranks compute its gradients, asks the clipping policy, and has them update.
    docs/extending.md lists what callbacks may use. `job`, `engine` and `planner` are internal.
    """

    def __init__(self, job: Job, engine: Engine, callbacks: Mapping[str, Callback]) -> None:
        self.job, self.engine = job, engine
        self.folder, self.config, self.total_steps = job.folder.path, job.config, job.total_steps
        self.stored_config = job.stored_config
        self.run, self.dataset, self.placement = job.identity, job.dataset, job.ranks.placement
        self.ranks = [info | vars(each) for info, each in zip(engine.ranks, job.ranks.assignments, strict=True)]
        self.checkpoints = CheckpointManager(job, engine.client)
        self.model = ModelHandle(job, engine, self.checkpoints)
        self.step = 0
        """The number of steps taken."""
        self.metrics: dict[str, float] = {"step": 0}
        """This step's line of metrics.jsonl, to which callbacks may add."""
        self.results: dict[str, str] = {}
        """What the run leaves behind and where, for the last lines on the screen."""
        self.stop_reason: str | None = None
        self.interruption: InterruptionCheck = lambda: None
        """Tells whether a signal has asked the run to stop."""

        settings = job.settings
        self._objective = job.objective
        self._policy = build(ClipPolicy, settings.optimizer.clip, "optimizer.clip")
        self._lr_schedule = build(LrSchedule, settings.optimizer.lr_schedule, "optimizer.lr_schedule")
        self._scaler, self._tensor_log = LossScaler(settings.precision), TensorLog(self.folder)
        self._named_callbacks, self._callbacks = callbacks, list(callbacks.values())
        self._batches = Batches(
            job.dataset.splits["train"],
            settings.trainer.batch_size,
            settings.seed,
            settings.data.shuffle,
            settings.data.corrupt_steps,
            job.ranks.source.architecture.vocab_size,
        )
        self._summary: dict[str, Any] = {}  # filled in before the callbacks close

        self.resumed, state = resume_from(self.checkpoints.restore(), job)
        if state:
            self._load_state(state)
        self.planner = StepPlanner(job, engine, state or {})
        if (architecture := self.placement.architecture).has_users_layers:
            check_isolation(engine, architecture, self.placement.grid.replicas)
        self.microbatch_tokens = self.planner.microbatch_tokens
        self._clock, self._reference = StepClock(engine.synchronize), Reference(job, engine, self.planner)
        self._evaluator = Evaluator(
            job.dataset, self._objective.for_evaluation(), engine, self.planner, self._reference, self._on_evaluation
        )

    @property
    def tokenizer(self) -> Tokenizer:
        """The `transformers` tokenizer, with the chat template that the run trains with."""
        return self.job.tokenizer

    def fit(self, interruption: InterruptionCheck) -> Interruption | None:
        """Trains to the end. At an interruption, which it returns, it saves after the current step and does no more."""
        self.interruption = interruption
        with contextlib.ExitStack() as closing:
            with self._writing_summary():
                interrupted = self._complete_reference()
                if has_begun := not interrupted:
                    for callback in self._callbacks:
                        closing.callback(callback.close, self, self._summary)
                        callback.before_training(self)
                    interrupted = self._train()
            if newest := self.checkpoints.newest():
                self.results["Checkpoint"] = short_path(newest)
            if has_begun:  # Otherwise nothing was saved, and the run may still need its emergency checkpoint.
                self.checkpoints.close()
            self.engine.shutdown()
        return interrupted

    def save(self, in_background: bool = False) -> None:
        """Writes a checkpoint of this step, unless there is one."""
        for callback in self._callbacks:
            callback.before_saving(self)
        with self._clock.paused():
            self.checkpoints.save(self._state(), in_background)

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
        with self._clock.paused():
            return self._evaluator.metrics(self.step, part, with_parts=False).get(f"{part}/loss")

    def evaluation_metrics(self, part: str) -> dict[str, float]:
        """All the metrics of a split and of its named sets, by the names under which they are logged."""
        with self._clock.paused():
            return self._evaluator.metrics(self.step, part, with_parts=True)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        *,
        batch_size: int = 32,
        seed: int = 0,
        on_answer: Callable[[int, list[int]], bool | None] | None = None,
        skip: Collection[int] = (),
        **sampling: Any,
    ) -> list[list[int]]:
        """The answers to these token ids, each up to and with its stop token.

        They are greedy, unless `sampling` has a `temperature`, with which `top_k` and `top_p` count. `on_answer` gets
        each prompt's number and answer as that ends. It must not drive the ranks, and returns true to give up the rest.
        The prompts with the numbers in `skip` get no answer.
        """
        generator = Generator(self.job, self.engine, self.step, self.microbatch_tokens)
        options = checked(Count, batch_size, "batch_size"), checked(Sampling, sampling, ""), seed
        answers: dict[int, list[int]] = {}
        with self._clock.paused():
            for number, answer in generator.answers(prompts, max_tokens, *options, skip):
                answers[number] = answer
                if on_answer and on_answer(number, answer):
                    break
        return [answers.get(number, []) for number in range(len(prompts))]

    def trace(self) -> list[Span]:
        """What each rank did and waited for in the latest step, by the leader's clock."""
        return self.engine.trace()

    def communication_dtype(self, parameter: str) -> torch.dtype:
        """The dtype in which a parameter's gradient is reduced. Its name is Hugging Face's or Megatron's."""
        return self.engine.communication_dtype(parameter)

    def _complete_reference(self) -> Interruption | None:
        """After an interruption here no callback fires, not even for the checkpoint's line of metrics."""
        steps, initial_weights = range(self.step + 1, self.total_steps + 1), self.checkpoints.initial_weights
        if interrupted := self._reference.complete(self._batches, steps, initial_weights, self.interruption):
            self.stop_reason, self._callbacks = interrupted.reason, []
            self._log_metrics()
        elif self._reference.seconds:
            self.metrics["perf/reference_seconds"] = self._reference.seconds
        return interrupted

    def _train(self) -> Interruption | None:
        if self.resumed.is_emergency:
            self._after_step()
        self._clock.lap()
        while not (interrupted := self.interruption()) and self.step < self.total_steps and not self.stop_reason:
            self._log_metrics()
            self._train_step()
            self._after_step()
        if interrupted:
            self.save()
            self.stop_reason = interrupted.reason
        else:
            for callback in self._callbacks:
                callback.after_training(self)
        self.checkpoints.finish()
        self._log_metrics()
        return interrupted

    def _after_step(self) -> None:
        self.checkpoints.poll()
        for callback in self._callbacks:
            callback.after_step(self)

    def _train_step(self) -> None:
        step, link_bytes = self.step + 1, self.engine.link_bytes
        packed, order = self.planner.plan(self._batches[step])
        policy, scale = self._policy, self._scaler.scale
        statistics = self.engine.train_step(
            step, packed, self._reference.of(packed), order, policy.norm_type, scale, policy.wants_tensor_norms
        )
        counts = len(packed.tokens), packed.supervised_tokens, self._objective.denominator(packed.supervised_counts)
        losses = statistics.losses(self.job.ranks.source.architecture, *counts)
        tensor_norms = {self.engine.tensor_names[number]: each for number, each in statistics.tensor_norms.items()}
        seen = StepSummary(norm := statistics.grad_norm, losses["train/loss"], tensor_norms)
        overflowed = self._scaler.overflowed(norm)
        clip = AdaptiveGradClipInfo(norm) if overflowed else checked_decision(policy, seen)
        lr = self.engine.peak_lr * checked_factor(self._lr_schedule, step, self.total_steps)
        self.engine.optimizer_step(
            step, lr, clip.clip_coef * scale, clip.zero_grad_flag, clip.tensor_clip_coefs, overflowed
        )

        if tensor_norms:
            self._tensor_log.append(step, tensor_norms, clip.tensor_clip_coefs)
        clip = replace(clip, weight_norm=statistics.weight_norm, num_zero_grad=statistics.zero_gradients)
        self.planner.observe(statistics.seconds, len(packed.tokens))
        self.step = step
        self.metrics = {
            "step": step,
            **losses,
            "train/lr": lr,
            "train/microbatch_tokens": self.microbatch_tokens,
            **throughput_metrics(self.job, self.engine, packed, self._clock.lap(), self.engine.link_bytes - link_bytes),
            **decision_metrics(clip, seen, policy.norm_type),
            **self._scaler.update(norm),
            **statistics.worker_metrics,
        }
        if reason := self._policy.stop_reason():
            self.stop(reason)
        if self.job.ranks.saves_on_failure:
            self.checkpoints.prepare_emergency_save(self._state())

    def _on_evaluation(self, part: str, done: int, total: int) -> None:
        for callback in self._callbacks:
            callback.during_evaluation(self, part, done, total)

    def _state(self) -> dict[str, Any]:
        """What a checkpoint keeps. The data position, learning rate and random numbers follow from step and seed."""
        is_sized = self.job.settings.parallelism.microbatch_tokens == "auto"
        return {
            "step": self.step,
            "metrics": self.metrics,
            "stop_reason": self.stop_reason,
            "microbatch_tokens": self.microbatch_tokens if is_sized else None,
            "codec": self.planner.codec,
            "clip": self._policy.state_dict(),
            "loss_scale": self._scaler.state_dict(),
            "callbacks": {name: callback.state_dict() for name, callback in self._named_callbacks.items()},
        }

    def _load_state(self, state: Mapping[str, Any]) -> None:
        self.step, self.metrics, self.stop_reason = state["step"], dict(state["metrics"]), state["stop_reason"]
        self._scaler.load_state_dict(state["loss_scale"])
        if state["clip"]:
            self._policy.load_state_dict(state["clip"])
        for name, callback in self._named_callbacks.items():
            if remembered := state["callbacks"].get(name):
                callback.load_state_dict(remembered)

    def _log_metrics(self) -> None:
        metrics, self.metrics = self.metrics, {}
        if len(metrics) > 1:
            self.job.folder.append_metrics(metrics)
            for callback in self._callbacks:
                callback.on_metrics(self, metrics)

    @contextlib.contextmanager
    def _writing_summary(self) -> Iterator[None]:
        """Leaves summary.json behind, however the run ends."""
        folder, data = self.job.folder, self.dataset.summary()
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
