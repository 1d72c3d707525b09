"""What one pass of some microbatches through the pipeline is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from framework.config.settings import Sampling
from framework.model.nn.kv_cache import KVCache
from framework.model.nn.microbatch import LossWeights
from framework.objectives import Objective

REFERENCE, UNIFORMS = "reference_log_probs", "uniforms"
"""The data with a number for each sample. The rest has one for each token."""


@dataclass(frozen=True)
class Round:
    """The microbatches of one training step, or of one pass of an evaluation or a generation."""

    step: int
    lengths: Sequence[Sequence[int]]
    data: Mapping[str, Tensor]
    """`tokens`, `targets` and maybe more, on the CPU, with the microbatches end to end. The cloud has none."""
    objective: Objective | None = None
    """Without one, the head gives each sample's log-probability."""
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
        tokens, samples = (slice(*(sum(map(size, self.lengths[:end])) for end in (start, stop))) for size in (sum, len))
        data = {name: each[samples if name in (REFERENCE, UNIFORMS) else tokens] for name, each in self.data.items()}
        return replace(self, lengths=self.lengths[start:stop], data=data, first=self.first + start)
