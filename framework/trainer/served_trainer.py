"""The leader's end of a `TrainingClient`: a trainer whose steps are the calls that come through a pipe."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from framework.data.samples import Answer, Sample, SampleGroup
from framework.errors import StorageError, UserError
from framework.objectives import Objective
from framework.objectives.base import REFERENCE_LOG_PROBS
from framework.optim.clipping import AdaptiveGradClipInfo
from framework.protocol.job import Interruption, InterruptionCheck
from framework.trainer.callback import build_callbacks
from framework.trainer.step import TrainingStep
from framework.trainer.trainer import Trainer

_POLL_S = 0.1


@dataclass(frozen=True)
class Serve:
    """The leader's program."""

    client: Connection

    def __call__(self, step: TrainingStep, interruption: InterruptionCheck) -> Interruption | None:
        trainer = ServedTrainer(step, build_callbacks(step.job.settings.callbacks))
        trainer.client = self.client
        return trainer.fit(interruption)


class ServedTrainer(Trainer):
    """A call is the name of a method without `on_`, and its arguments. Each reply has the number of steps taken.

    The client has checked the arguments. A method raises `UserError` only while the ranks are idle.
    """

    client: Connection
    _sample_calls = 0
    """Those since the latest step."""
    _callbacks_are_due = False

    def _take_steps(self) -> Interruption | None:
        interrupted = self._serve()
        self.on_end_step()
        return interrupted

    def _serve(self) -> Interruption | None:
        reply: Any = None
        while True:
            self.client.send((self.step, self.stop_reason, reply))
            with self.training_step.clock.paused():
                while not self.client.poll(_POLL_S):
                    if interrupted := self.interruption():
                        return interrupted
            try:
                name, arguments = _unpickled(self.client.recv_bytes())
                if name == "close":
                    (has_raised,) = arguments
                    return Interruption.CLIENT if has_raised else None
                if interrupted := self.interruption():
                    return interrupted
                reply = getattr(self, f"on_{name}")(*arguments)
            except UserError as error:
                reply = error

    def _after_step(self) -> None:
        """The callbacks wait for what the user's loop logs of this step, such as a validation loss."""
        self._callbacks_are_due = True

    def on_end_step(self) -> None:
        if self._callbacks_are_due:
            self._callbacks_are_due = False
            super()._after_step()

    def on_forward_backward(self, samples: Sequence[Sample], objective: Objective | None) -> dict[str, float]:
        self.on_end_step()
        if self.stop_reason:
            raise UserError(f"The run has been stopped: {self.stop_reason}")
        if self.step >= self.total_steps:
            raise UserError(
                f"The run has taken its {self.total_steps} steps. See trainer.steps and trainer.skip_train."
            )
        if (objective or self._job.objective).needs_reference:
            sums = (float(each.cumsum()[-1]) for each in self.on_log_probs(samples, 1.0, reference=True))
            samples = [
                SampleGroup.of(
                    [replace(x, fields={**x.fields, REFERENCE_LOG_PROBS: next(sums)}) for x in each.sequences]
                )
                for each in samples
            ]
        return self.training_step.forward_backward(samples, objective)

    def on_optim_step(self) -> AdaptiveGradClipInfo:
        if self.training_step.has_gradients:
            self._log_metrics()
            self._sample_calls = 0
            self.model.loaded_step = None
        return self._optim_step({})

    def on_log_probs(self, samples: Sequence[Sample], temperature: float, reference: bool) -> list[np.ndarray]:
        step = self.training_step
        rounds = step.planner.rounds(np.array([len(sample.tokens) for sample in samples]))
        return [each for n in rounds for each in step.log_probs(samples[n.start : n.stop], temperature, reference)]

    def on_sample(self, prompts: list[list[int]], max_tokens: int, seed: int | None, options: dict) -> list[Answer]:
        self._sample_calls += 1
        seeds = (self._job.settings.seed, self.step, self._sample_calls) if seed is None else seed
        return self.training_step.sample(prompts, max_tokens, seed=seeds, **options)

    def on_log(self, metrics: Mapping[str, float]) -> None:
        self.metrics |= metrics

    def on_save(self) -> Path | None:
        self.on_end_step()
        if self.model.loaded_step is not None:
            raise UserError(f"Step {self.step} was saved before other weights were loaded. Take a step first.")
        self.save()
        if failure := self.checkpoints.take_failure():
            raise UserError(f"{failure} Make room, and save again.")
        return self.checkpoints.newest()

    def on_load(self, step: int) -> None:
        if self.training_step.has_gradients:
            raise UserError("optim_step must follow forward_backward before other weights are loaded.")
        self.on_end_step()
        self.checkpoints.load(step)
        self.model.loaded_step = step if step != self.step and self.checkpoints.has(self.step) else None

    def on_export(self, folder: Path, adapter: bool, dtype: str) -> None:
        try:
            (self.model.save_adapter if adapter else self.model.save_pretrained)(folder, dtype)
        except StorageError as error:
            raise UserError(f"{folder} cannot be written: {error.__context__}.") from None


def _unpickled(call: bytes) -> tuple[str, Sequence[Any]]:
    try:
        return pickle.loads(call)
    except Exception as error:  # It imports the user's modules.
        raise UserError(
            f"The ranks cannot load an argument: {type(error).__name__}: {error}. Its module must be one that could be "
            "imported when the client was opened."
        ) from None
