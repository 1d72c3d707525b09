"""The training step, as an object that any loop can drive."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from framework.config.components import build, checked
from framework.config.settings import Count, Sampling
from framework.data.samples import Answer, Sample
from framework.data.store.packing import Packed
from framework.errors import UserError
from framework.objectives import Objective
from framework.optim.clipping import AdaptiveGradClipInfo, ClipPolicy, StepSummary
from framework.optim.clipping.decisions import checked_decision, decision_metrics
from framework.optim.loss_scale import LossScaler
from framework.optim.lr_schedules import LrSchedule, checked_factor
from framework.protocol.step_statistics import StepStatistics, summed
from framework.runs.tensor_log import TensorLog
from framework.trainer.checkpoint_manager import CheckpointManager
from framework.trainer.clock import StepClock
from framework.trainer.engine import Engine
from framework.trainer.evaluation import EvaluationTotals
from framework.trainer.generation import Generator
from framework.trainer.isolation import check_isolation
from framework.trainer.job import OPEN_ENDED, Job
from framework.trainer.resume_state import resume_from
from framework.trainer.step_planner import StepPlanner
from framework.trainer.throughput import throughput_metrics


class _Pass(NamedTuple):
    """What the leader knows of one `forward_backward`. The norms in its statistics are of the step so far."""

    packed: Packed
    statistics: StepStatistics
    denominator: float


class TrainingStep:
    """Trains and queries the model that the ranks hold between them. It takes samples, and needs no dataset.

    Building it loads the weights: the newest checkpoint's if the job resumes, and otherwise the initial ones.
    """

    def __init__(self, job: Job, engine: Engine) -> None:
        self.job = job
        self.engine = engine
        self.number = 0
        """The number of optimizer steps taken."""
        self.metrics: dict[str, float] = {}
        """Those of the latest optimizer step."""
        self.policy = build(ClipPolicy, job.settings.optimizer.clip, "optimizer.clip")
        self._lr_schedule = build(LrSchedule, job.settings.optimizer.lr_schedule, "optimizer.lr_schedule")
        self._objective = job.objective
        self._scaler = LossScaler(job.settings.precision)
        self._tensor_log = TensorLog(job.folder.path)
        self._passes: list[_Pass] = []
        self._link_bytes = 0
        """What those have sent and received."""

        self.checkpoints = CheckpointManager(job, engine.client)
        self.resumed, self.loaded_state = resume_from(self.checkpoints.restore(), job)
        """`loaded_state` is the checkpoint's, with what the loop gave to `save`. It is empty at a fresh start."""
        if self.loaded_state:
            self._load_state(self.loaded_state)
        self.planner = StepPlanner(job, engine, self.loaded_state)
        self.clock = StepClock(engine.synchronize)
        if job.ranks.placement.architecture.has_users_layers:
            check_isolation(self.log_probs, job.ranks.placement.architecture, engine.ranks)

    @property
    def has_gradients(self) -> bool:
        return bool(self._passes)

    def forward_backward(self, samples: Sequence[Sample], objective: Objective | None = None) -> dict[str, float]:
        """Adds the gradients of these samples to the step's. Returns their `loss` and other metrics."""
        link_bytes = self.engine.link_bytes
        packed, order = self.planner.plan(samples)
        denominator = (objective or self._objective).denominator(packed.supervised_counts)
        earlier = sum(each.denominator for each in self._passes)
        statistics = self.engine.train_step(
            self.number + 1,
            packed,
            order,
            self.policy.norm_type,
            self._scaler.scale,
            self.policy.wants_tensor_norms,
            earlier / (earlier + denominator),
            objective,
        )
        self._link_bytes += self.engine.link_bytes - link_bytes
        self._passes.append(_Pass(packed, statistics, denominator))
        return self._losses(self._passes[-1:])

    def optim_step(self) -> AdaptiveGradClipInfo:
        """Asks the clipping policy, has the ranks update their weights, and sets `metrics`."""
        if not self._passes:
            raise UserError("forward_backward must come before optim_step.")
        passes = self._passes
        self._passes = []
        statistics = passes[-1].statistics
        losses = self._losses(passes)
        link_bytes_before = self.engine.link_bytes - self._link_bytes
        self._link_bytes = 0
        number = self.number + 1
        norm = statistics.grad_norm
        tensor_norms = {self.engine.tensor_names[index]: each for index, each in statistics.tensor_norms.items()}
        summary = StepSummary(norm, losses["loss"], tensor_norms)
        overflowed = self._scaler.overflowed(norm)
        clip = AdaptiveGradClipInfo(norm) if overflowed else checked_decision(self.policy, summary)
        total = self.job.total_steps
        lr = self.engine.peak_lr * (1.0 if total == OPEN_ENDED else checked_factor(self._lr_schedule, number, total))
        divisor = clip.clip_coef * self._scaler.scale
        self.engine.optimizer_step(number, lr, divisor, clip.zero_grad_flag, clip.tensor_clip_coefs, overflowed)

        if tensor_norms:
            self._tensor_log.append(number, tensor_norms, clip.tensor_clip_coefs)
        clip = replace(clip, weight_norm=statistics.weight_norm, num_zero_grad=statistics.zero_gradients)
        self.planner.observe(statistics.seconds, passes[-1].packed.computed_tokens)
        link_bytes = self.engine.link_bytes - link_bytes_before
        self.number = number
        self.metrics = {
            "step": number,
            **{f"train/{name}": value for name, value in losses.items()},
            "train/lr": lr,
            "train/microbatch_tokens": self.planner.microbatch_tokens,
            **throughput_metrics(self.job, self.engine, [each.packed for each in passes], self.clock.lap(), link_bytes),
            **decision_metrics(clip, summary, self.policy.norm_type),
            **self._scaler.update(norm),
            **statistics.worker_metrics,
        }
        return clip

    def evaluate(self, samples: Sequence[Sample]) -> EvaluationTotals:
        """Sums the validation objective over these samples, without gradients or dropout."""
        with self.clock.paused():
            packed = self.planner.pack_for_inference(samples)
            return EvaluationTotals(self.engine.evaluate(self.number, packed), packed.supervised_counts)

    def log_probs(
        self, samples: Sequence[Sample], temperature: float = 1.0, reference: bool = False
    ) -> list[np.ndarray]:
        """For each sample, the log-probabilities of its supervised tokens. A group gives an array for each member.

        With `reference`, they are those of the model with which the run began.
        """
        with self.clock.paused():
            packed = self.planner.pack_for_inference(samples)
            return packed.by_sample(self.engine.log_probs(packed, temperature, reference and self.number > 0))

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        *,
        batch_size: int = 32,
        seed: int | Sequence[int] = 0,
        on_answer: Callable[[int, list[int]], bool | None] | None = None,
        skip: Collection[int] = (),
        **sampling: Any,
    ) -> list[Answer]:
        """Returns the answers to these token ids.

        They are greedy, unless `sampling` has a `temperature`, with which `top_k` and `top_p` count. `on_answer` gets
        each prompt's number and its answer's tokens as that ends. It must not drive the ranks, and returns true to give
        up the rest. The prompts with the numbers in `skip` get no answer.
        """
        generator = Generator(self.job, self.engine, self.number, self.planner.microbatch_tokens)
        batch_size = checked(Count, batch_size, "batch_size")
        options = checked(Sampling, sampling, "")
        seeds = [seed] if isinstance(seed, int) else seed
        answers = [Answer(list(prompt)) for prompt in prompts]
        with self.clock.paused():
            for number, answer in generator.answers(prompts, max_tokens, batch_size, options, seeds, skip):
                answers[number] = answer
                if on_answer and on_answer(number, answer.tokens):
                    break
        return answers

    def save(self, loop_state: Mapping[str, Any], in_background: bool = False) -> None:
        """Writes a checkpoint of this step, unless there is one. `loop_state` comes back in `loaded_state`."""
        with self.clock.paused():
            self.checkpoints.save({**self.state_dict(), **loop_state}, in_background)

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps besides tensors. The learning rate and random numbers follow from step and seed."""
        is_sized = self.job.settings.parallelism.microbatch_tokens == "auto"
        return {
            "step": self.number,
            "metrics": self.metrics,
            "stop_reason": None,
            "microbatch_tokens": self.planner.microbatch_tokens if is_sized else None,
            "codec": self.planner.codec,
            "clip": self.policy.state_dict(),
            "loss_scale": self._scaler.state_dict(),
            "callbacks": {},
        }

    def _losses(self, passes: Sequence[_Pass]) -> dict[str, float]:
        together = replace(
            passes[-1].statistics,
            objective_sums=summed(each.statistics.objective_sums for each in passes),
            auxiliary_sums=summed(each.statistics.auxiliary_sums for each in passes),
        )
        return together.losses(
            self.job.ranks.source.architecture,
            tokens=sum(len(each.packed.tokens) for each in passes),
            supervised_tokens=sum(each.packed.supervised_tokens for each in passes),
            denominator=sum(each.denominator for each in passes),
        )

    def _load_state(self, state: Mapping[str, Any]) -> None:
        self.number = state["step"]
        self._scaler.load_state_dict(state["loss_scale"])
        if state["clip"]:
            self.policy.load_state_dict(state["clip"])
