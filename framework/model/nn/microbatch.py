"""The state that accompanies a microbatch through the layers: sample lengths, seed, KV cache and auxiliary losses."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from framework.model.nn.context_parallel import ContextParallel
from framework.model.nn.kv_cache import KVCache
from framework.system.devices import to_device

LOAD_BALANCING = "load_balancing_loss"
ROUTER_Z = "router_z_loss"
MTP = "mtp_loss"
AUXILIARY_LOSSES = LOAD_BALANCING, ROUTER_Z, MTP


@dataclass(frozen=True)
class LossWeights:
    """The weights of one microbatch within its step, among the microbatches of all replicas."""

    token: float = 0.0
    """The factor on the gradient of a loss that is summed over all tokens, supervised or not."""
    microbatch: float = 0.0
    supervised: float = 0.0
    """The same for a sum over the supervised tokens."""
    objective: float = 0.0
    """The same for the objective's sum."""


@dataclass(eq=False)
class Microbatch:
    """What the layers know about a pack of samples."""

    lengths: list[int]
    seed: tuple[int, ...] = ()
    """Seeds its dropout."""
    kv_cache: KVCache | None = None
    loss_weights: LossWeights = field(default_factory=LossWeights)
    token_ids: Tensor | None = None
    """On the host. Only multi-token prediction needs them."""
    cp: ContextParallel = field(default_factory=ContextParallel)

    def __post_init__(self) -> None:
        self.tokens = sum(self.lengths)
        self.own = self.cp.own(self.tokens)
        """Under context parallelism, the layers see only this stretch of the tokens."""
        self.own_tokens = self.own.stop - self.own.start
        self.counted: set[int] = set()
        """The layers whose routers have counted its tokens, which a recomputed one must not do again."""
        self.losses: dict[tuple[str, int], Tensor] = {}
        """Auxiliary losses, summed over its own tokens, by name and layer. A recomputed layer overwrites its own."""
        self._mean_weights: Tensor | None = None

    def spans(self) -> list[range]:
        """The position ids of each sample's tokens."""
        return self.kv_cache.bounds.positions if self.kv_cache else [range(length) for length in self.lengths]

    def shift_left(self, values: Tensor, distance: int, fill: int) -> Tensor:
        """Shifts `values`, on the host, left by `distance` within each sample, and pads its end with `fill`."""
        following = np.repeat(np.cumsum(self.lengths), self.lengths) - np.arange(self.tokens) - 1
        return values.roll(-distance).masked_fill(torch.from_numpy(following < distance), fill)

    def mean_weights(self, device: torch.device) -> Tensor:
        """The fp32 matrix, samples x own tokens, whose product with rows is this rank's term of each sample's mean."""
        if self._mean_weights is None:
            lengths = to_device(np.array(self.lengths)[:, None], device)
            ends = lengths.cumsum(dim=0)
            tokens = torch.arange(self.own.start, self.own.stop, device=device)
            self._mean_weights = ((tokens >= ends - lengths) & (tokens < ends)) / lengths
        return self._mean_weights


class UsesMicrobatch:
    """Marks a module whose layer sets its `microbatch` before each forward pass. Megatron passes none to an MLP."""

    microbatch: Microbatch


def positions(spans: Sequence[range]) -> np.ndarray:
    """The position ids of all the `spans`, concatenated."""
    return np.concatenate([np.arange(span.start, span.stop) for span in spans])
