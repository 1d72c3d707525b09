"""Direct preference optimization (Rafailov et al., 2023)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from framework.config.settings import Positive
from framework.objectives.base import Objective, SupervisedTokens


@dataclass
class Dpo(Objective):
    """Makes each chosen answer gain more on the starting model, in log-probability, than its rejected one does."""

    beta: Positive = 0.1

    takes_pairs = True
    needs_reference = True

    def loss(self, tokens: SupervisedTokens) -> Mapping[str, Tensor]:
        rewards = self.beta * (tokens.sum_by_sample(tokens.log_probs) - tokens.reference_log_probs)
        chosen = rewards[0::2]
        rejected = rewards[1::2]
        return {
            "loss": -F.logsigmoid(chosen - rejected),
            "reward_margin": chosen - rejected,
            "reward_accuracy": chosen > rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }

    def denominator(self, counts: Sequence[int]) -> float:
        return len(counts) // 2
