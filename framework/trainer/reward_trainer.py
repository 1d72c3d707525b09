"""The training loop for an objective that learns from the model's own answers to the data's prompts."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from framework.data.samples import Answer, Prompt, Sample, SampleGroup
from framework.errors import UserError
from framework.objectives import Grpo
from framework.objectives.grpo import ADVANTAGE, OLD_LOG_PROBS, REF_LOG_PROBS
from framework.trainer.trainer import Trainer

_TRAINING, _EVALUATION = range(2)
"""They keep the seeds of the two apart."""
_EVALUATED_AT_ONCE = 1024


class _Group(NamedTuple):
    """The answers to one prompt, and what each reward function gave each."""

    answers: list[Answer]
    rewards: dict[str, list[float]]


class RewardTrainer(Trainer):
    """Samples answers to a batch of prompts, scores them, and takes `num_iterations` steps on them."""

    _groups: Sequence[_Group] = ()
    """Those of the latest batch, while steps are left to take on them."""

    @cached_property
    def _objective(self) -> Grpo:
        objective = self._job.objective
        assert isinstance(objective, Grpo)
        return objective

    def _forward_backward(self) -> dict[str, float]:
        objective = self._objective
        batch, iteration = divmod(self.step, objective.num_iterations)
        prompts: Sequence[Any] = self._batches[batch + 1]
        started = time.perf_counter()
        groups = self._groups or self._answer(prompts, objective.num_generations, seed=(_TRAINING, batch))
        self._groups = groups if iteration + 1 < objective.num_iterations else ()
        samples, share = self._samples(prompts, groups)
        seconds = time.perf_counter() - started
        losses = self.training_step.forward_backward(samples)
        rewards = self._totals(groups)
        metrics = self._reward_metrics(groups) | {"frac_reward_zero_std": float(np.mean(np.ptp(rewards, axis=1) == 0))}
        if "clip_ratio" in losses:
            metrics["clip_ratio"] = share * losses["clip_ratio"]
        return {f"train/{name}": value for name, value in metrics.items()} | {"perf/sampling_seconds": seconds}

    def _answer(self, prompts: Sequence[Prompt], count: int, seed: tuple[int, int]) -> list[_Group]:
        objective = self._objective
        answers = self.training_step.sample(
            [prompt.tokens.tolist() for prompt in prompts for _ in range(count)],
            objective.max_completion_length,
            batch_size=objective.answers_at_once,
            seed=(self._job.settings.seed, *seed),
            **objective.sampling._asdict(),
        )
        groups = []
        with self.training_step.clock.paused(), self._saving_at_a_mistake():
            for number, prompt in enumerate(prompts):
                own = answers[number * count : (number + 1) * count]
                token_ids = [answer.tokens for answer in own]
                decoded = self.tokenizer.batch_decode(token_ids, skip_special_tokens=True)
                texts = [self.dataset.text_format.restore(text) for text in decoded]
                rewards = objective.rewards.of(
                    prompt.where, prompt.given, prompt.expected, prompt.columns, texts, token_ids
                )
                groups.append(_Group(own, rewards))
        return groups

    @contextlib.contextmanager
    def _saving_at_a_mistake(self) -> Iterator[None]:
        """A reward function may fail at any step. The run can then resume with a mended one."""
        try:
            yield
        except UserError:
            if self.step and self.total_steps:
                unlogged = self.metrics
                self.metrics = unlogged or self.training_step.metrics
                self.save()
                self.metrics = unlogged
            raise

    def _samples(self, prompts: Sequence[Prompt], groups: Sequence[_Group]) -> tuple[list[Sample], float]:
        """Returns those that are computed, and their share of the batch's denominator.

        A group without advantages has no gradient unless there is a KL term, and is then left out.
        """
        objective = self._objective
        advantages = objective.advantages(self._totals(groups))
        kept = [n for n in range(len(groups)) if objective.beta or advantages[n].any()] or [0]
        lengths = np.array([[len(answer.tokens) for answer in group.answers] for group in groups])
        share = objective.denominator(lengths[kept].ravel().tolist()) / objective.denominator(lengths.ravel().tolist())
        advantages *= share  # The loss is linear in them, so this gives it the denominator of the whole batch.

        plain = [answer.as_sample() for n in kept for answer in groups[n].answers]
        reference = iter(self.training_step.log_probs(plain, objective.temperature, True) if objective.beta else ())
        samples: list[Sample] = []
        for number in kept:
            members = []
            for answer, advantage in zip(groups[number].answers, advantages[number], strict=True):
                fields = {**prompts[number].fields, ADVANTAGE: advantage, OLD_LOG_PROBS: answer.log_probs}
                members.append(
                    answer.as_sample(**fields, **({REF_LOG_PROBS: next(reference)} if objective.beta else {}))
                )
            fits = len(prompts[number].tokens) + lengths[number].sum() <= self.microbatch_tokens
            samples += [SampleGroup.of(members)] if fits and self.training_step.planner.shares else members
        return samples, share

    def _totals(self, groups: Sequence[_Group]) -> np.ndarray:
        """The weighted sum of the functions' rewards, as prompts x answers."""
        weights = self._objective.rewards.weights
        return np.array([np.dot(list(weights.values()), [group.rewards[name] for name in weights]) for group in groups])

    def _reward_metrics(self, groups: Sequence[_Group]) -> dict[str, float]:
        rewards = self._totals(groups)
        answers = [answer for group in groups for answer in group.answers]
        names = self._objective.rewards.weights
        metrics = {
            "reward": rewards.mean(),
            "reward_std": rewards.std(ddof=1) if rewards.size > 1 else 0,
            **{f"reward_{name}": np.mean([each.rewards[name] for each in groups]) for name in names if len(names) > 1},
            "completion_length": np.mean([len(answer.tokens) for answer in answers]),
            "completions_cut": np.mean([not answer.has_stopped for answer in answers]),
            "entropy": np.concatenate([answer.entropies for answer in answers]).mean(),
        }
        return {name: float(value) for name, value in metrics.items()}

    def _metrics_of(self, split: str, named_sets: list[str]) -> dict[str, float]:
        """One answer to each prompt, with the same random numbers each time. The loss is the reward, negated."""
        splits = self.dataset.splits
        if split not in splits:
            return super()._metrics_of(split, named_sets)
        prompts = splits[split]
        groups: list[_Group] = []
        for start in range(0, len(prompts), _EVALUATED_AT_ONCE):
            for callback in self._callbacks:
                callback.during_evaluation(self, split, start, len(prompts))
            some: list[Any] = [prompts[n] for n in range(start, min(start + _EVALUATED_AT_ONCE, len(prompts)))]
            groups += self._answer(some, 1, seed=(_EVALUATION, start))
        metrics: dict[str, float] = {}
        for name in split, *named_sets:
            own = self._reward_metrics(
                [groups[n] for n in np.flatnonzero(np.isin(prompts.entries, splits[name].entries))]
            )
            metrics |= {f"{name}/{key}": value for key, value in {"loss": 0.0 - own["reward"], **own}.items()}
        return metrics

    def _state(self) -> dict[str, Any]:
        groups = [[list(map(asdict, answers)), rewards] for answers, rewards in self._groups]
        return super()._state() | {"answers": groups}

    def _load_state(self, state: Mapping[str, Any]) -> None:
        super()._load_state(state)
        self._groups = [
            _Group([Answer(**each) for each in answers], rewards) for answers, rewards in state.get("answers", ())
        ]
