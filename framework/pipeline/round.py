"""What one pass of some microbatches through the pipeline is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from framework.config.settings import Sampling
from framework.model.nn.kv_cache import KVCache
from framework.model.nn.microbatch import LossWeights
from framework.objectives import Objective

_OF_SAMPLES = "sample_"
"""The prefix of the data that has a number for each sample. The rest has one for each token."""
GROUP_IDS = "sample_groups"
UNIFORMS = "sample_uniforms"
SAMPLE_FIELD = "sample_field/"
TOKEN_FIELD = "token_field/"


@dataclass(frozen=True)
class Round:
    """The microbatches of one training step, or of one pass of an evaluation or a generation."""

    step: int
    lengths: Sequence[Sequence[int]]
    data: Mapping[str, Tensor]
    """`tokens`, `targets` and maybe more, on the CPU, with the microbatches end to end. The cloud has none."""
    objective: Objective | None = None
    """Without one, the head gives each supervised token's log-probability."""
    loss_weights: LossWeights | None = None
    """Only a training step has them."""
    seed: int = 0
    first: int = 0
    """The number of its first microbatch, among those of all replicas."""
    kv_cache: KVCache | None = None
    """Set only in generation, where the head chooses a token at each target's position."""
    sampling: Sampling = Sampling()  # noqa: RUF009

    @property
    def training(self) -> bool:
        return self.loss_weights is not None

    def slice(self, start: int, stop: int) -> "Round":
        """Returns the round with only the microbatches from `start` to `stop`."""
        before = self.lengths[:start]
        own = self.lengths[start:stop]
        first_token = sum(map(sum, before))
        first_sample = sum(map(len, before))
        tokens = slice(first_token, first_token + sum(map(sum, own)))
        samples = slice(first_sample, first_sample + sum(map(len, own)))
        data = {name: each[samples if name.startswith(_OF_SAMPLES) else tokens] for name, each in self.data.items()}
        return replace(self, lengths=own, data=data, first=self.first + start)

    def fields(self, prefix: str) -> dict[str, Tensor]:
        """The samples' fields of one kind, `SAMPLE_FIELD` or `TOKEN_FIELD`, by their own names."""
        return {name.removeprefix(prefix): each for name, each in self.data.items() if name.startswith(prefix)}
