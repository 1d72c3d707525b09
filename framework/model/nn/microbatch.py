"""The state that accompanies a microbatch through the layers: sample lengths, seed, KV cache and auxiliary losses."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from framework.model.nn.context_parallel import ContextParallel
from framework.model.nn.kv_cache import KVCache
from framework.system.devices import to_device

LOAD_BALANCING, ROUTER_Z, MTP = "load_balancing_loss", "router_z_loss", "mtp_loss"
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


class Microbatch:
    """What the layers know about a pack of samples."""

    def __init__(
        self,
        lengths: Sequence[int],
        seed: tuple[int, ...] = (),
        kv_cache: KVCache | None = None,
        loss_weights: LossWeights | None = None,
        token_ids: Tensor | None = None,
        cp: ContextParallel = ContextParallel(),  # noqa: B008
    ) -> None:
        """`seed` seeds its dropout. Only multi-token prediction needs `token_ids`, on the host."""
        self.lengths, self.seed, self.kv_cache = list(lengths), seed, kv_cache
        self.loss_weights = loss_weights or LossWeights()
        self.tokens, self.token_ids = sum(lengths), token_ids
        self.cp, self.own = cp, cp.own(self.tokens)
        """Under context parallelism, the layers see only the stretch `own` of the tokens."""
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
            ends, tokens = lengths.cumsum(dim=0), torch.arange(self.own.start, self.own.stop, device=device)
            self._mean_weights = ((tokens >= ends - lengths) & (tokens < ends)) / lengths
        return self._mean_weights


def positions(spans: Sequence[range]) -> np.ndarray:
    """The position ids of all the `spans`, concatenated."""
    return np.concatenate([np.arange(span.start, span.stop) for span in spans])
