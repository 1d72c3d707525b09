"""Group relative policy optimization (Shao et al., 2024), with the names and defaults of TRL's `GRPOConfig`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from framework.config.settings import Count, CountOrZero, NonNegative, Pieces, Positive, Rollouts, Sampling, Size, Text
from framework.objectives.base import Objective, SupervisedTokens
from framework.objectives.rewards import Rewards

ADVANTAGE = "advantage"
OLD_LOG_PROBS = "old_log_probs"
REF_LOG_PROBS = "ref_log_probs"
_STD_FLOOR = 1e-4


@dataclass
class Grpo(Objective):
    """Makes those answers to a prompt more likely that earn more than the others.

    A sample has the field `advantage`. For each token, it has `old_log_probs` if `num_iterations` is over 1, and
    `ref_log_probs` if there is a `beta`.
    """

    reward_funcs: list[Text] = field(default_factory=list)
    reward_weights: list[Annotated[float, Field(allow_inf_nan=False)]] | None = None
    pattern: Text | None = None
    num_generations: Annotated[Pieces, Field(ge=2)] = 8
    max_completion_length: Size = 512
    temperature: Positive = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: CountOrZero = 0
    loss_type: Literal["grpo", "dapo", "dr_grpo"] = "dapo"
    scale_rewards: Literal["group", "batch", "none"] = "group"
    num_iterations: Count = 1
    epsilon: NonNegative = 0.2
    epsilon_high: NonNegative | None = None
    beta: NonNegative = 0.0
    answers_at_once: Count = 256

    def __post_init__(self) -> None:
        self.is_linear = self.num_iterations == 1 and not self.beta
        self.rewards = Rewards(self.reward_funcs, self.reward_weights, self.pattern)

    @property
    def rollouts(self) -> Rollouts:
        return Rollouts(
            self.num_generations, self.max_completion_length, self.num_iterations, not self.reward_funcs, self.beta > 0
        )

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_k or None, self.top_p)

    def advantages(self, rewards: np.ndarray) -> np.ndarray:
        """Takes the rewards as prompts x answers."""
        centered = np.where(
            np.ptp(rewards, axis=1, keepdims=True) > 0, rewards - rewards.mean(axis=1, keepdims=True), 0
        )
        if self.scale_rewards == "none":
            return centered
        spread = rewards.std(axis=1 if self.scale_rewards == "group" else None, ddof=1, keepdims=True)
        return centered / (spread + _STD_FLOOR)

    def loss(self, tokens: SupervisedTokens) -> Mapping[str, Tensor]:
        log_probs = tokens.log_probs
        advantages = tokens.sample_fields[ADVANTAGE][tokens.sample_ids]
        old = tokens.token_fields[OLD_LOG_PROBS] if self.num_iterations > 1 else log_probs.detach()
        ratios = (log_probs - old).exp()
        clipped = ratios.clamp(1 - self.epsilon, 1 + (self.epsilon if self.epsilon_high is None else self.epsilon_high))
        terms = {"loss": -torch.minimum(ratios * advantages, clipped * advantages)}
        if self.num_iterations > 1:
            terms["clip_ratio"] = (clipped * advantages < ratios * advantages).double()
        if self.beta:
            gap = tokens.token_fields[REF_LOG_PROBS] - log_probs
            terms["kl"] = (gap.exp() - gap - 1) * ratios  # With the ratio, its gradient is unbiased too.
            terms["loss"] = terms["loss"] + self.beta * terms["kl"]
        if self.loss_type == "grpo":
            return {name: tokens.sum_by_sample(each) / tokens.counts for name, each in terms.items()}
        return terms

    def denominator(self, counts: Sequence[int]) -> float:
        if self.loss_type == "dapo":
            return sum(counts)
        return len(counts) * (self.max_completion_length if self.loss_type == "dr_grpo" else 1)
