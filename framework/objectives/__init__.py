"""What a run minimizes: the interface of an objective, and the ones that Horseshoe ships."""

from framework.objectives.base import Objective, SupervisedTokens
from framework.objectives.dpo import Dpo
from framework.objectives.grpo import Grpo
from framework.objectives.sft import Sft

__all__ = ["Dpo", "Grpo", "Objective", "Sft", "SupervisedTokens"]
