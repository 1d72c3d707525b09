"""A loop and an objective of a user's own, which the ranks import."""

import json
from dataclasses import dataclass
from pathlib import Path

from framework import Objective


class GroupBaseline(Objective):
    """REINFORCE: a sample's reward less the mean of its group, times the weighted log-probability of its tokens."""

    def loss(self, tokens):
        rewards = tokens.sample_fields["reward"]
        is_in_group = (tokens.group_ids[:, None] == tokens.group_ids).double()
        advantages = rewards - is_in_group @ rewards / is_in_group.sum(dim=1)
        return -advantages * tokens.sum_by_sample(tokens.token_fields["weight"] * tokens.log_probs)


@dataclass
class TwoSteps:
    groups: list
    results: Path

    def __call__(self, step, interruption):
        steps = []
        for _ in range(2):
            loss = step.forward_backward(self.groups)["loss"]
            norm = step.optim_step().max_grad_norm
            steps.append([loss, norm, [each.tolist() for each in step.log_probs(self.groups)]])
        self.results.write_text(json.dumps(steps))
