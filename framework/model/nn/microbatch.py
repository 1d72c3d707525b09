"""What the layers know of the microbatch that is going through them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from framework.system.devices import to_device

LOAD_BALANCING, ROUTER_Z, MTP = "load_balancing_loss", "router_z_loss", "mtp_loss"
AUXILIARY_LOSSES = LOAD_BALANCING, ROUTER_Z, MTP


@dataclass
class KVCache:
    """What generation remembers of one microbatch from round to round."""

    lengths: list[int]
    """Of each sample, before this round."""
    keys_and_values: dict[tuple[int, int], tuple[Tensor, Tensor]] = field(default_factory=dict)
    """By layer and sample."""

    def extend(self, layer: int, sample: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if sample >= len(self.lengths):  # the filler of sequence parallelism
            return key, value
        if earlier := self.keys_and_values.get((layer, sample)):
            key, value = torch.cat([earlier[0], key]), torch.cat([earlier[1], value])
        self.keys_and_values[layer, sample] = key, value
        return key, value


@dataclass(frozen=True)
class LossWeights:
    """What a microbatch counts for in its step, among those of all replicas."""

    token: float = 0.0
    """What a loss that is summed over all tokens, supervised or not, is multiplied by for its gradient."""
    microbatch: float = 0.0


class Microbatch:
    """Samples end to end. It is no dataclass, since FSDP2 would hand the model a copy of one."""

    def __init__(
        self,
        lengths: Sequence[int],
        seed: tuple[int, ...] = (),
        kv_cache: KVCache | None = None,
        loss_weights: LossWeights | None = None,
        token_ids: Tensor | None = None,
    ) -> None:
        """`seed` is that of its dropout. Multi-token prediction alone needs `token_ids`, on the host."""
        self.lengths, self.seed, self.kv_cache, self.loss_weights = (
            list(lengths),
            seed,
            kv_cache,
            loss_weights or LossWeights(),
        )
        self.tokens, self.token_ids = sum(lengths), token_ids
        self.losses: dict[tuple[str, int], Tensor] = {}
        """Auxiliary losses, summed over the tokens, by name and layer. To recompute a layer adds nothing."""
        self._mean_weights: Tensor | None = None

    def spans(self, filler: int = 0) -> list[range]:
        """The positions of each sample's tokens. A `filler` is one more sample, of that length."""
        lengths = self.lengths + [filler] * bool(filler)
        starts = itertools.chain(self.kv_cache.lengths if self.kv_cache else [], itertools.repeat(0))
        return [range(start, start + length) for start, length in zip(starts, lengths, strict=False)]

    def ahead(self, values: Tensor, distance: int, fill: int) -> Tensor:
        """For each position, the value so much further on in its sample. `values` is on the host."""
        following = np.repeat(np.cumsum(self.lengths), self.lengths) - np.arange(self.tokens) - 1
        return values.roll(-distance).masked_fill(torch.from_numpy(following < distance), fill)

    def mean_weights(self, device: torch.device) -> Tensor:
        """Samples x tokens, in fp32. Times a matrix with one row a token, it gives each sample's mean row."""
        if self._mean_weights is None:
            lengths = to_device(np.array(self.lengths)[:, None], device)
            ends, tokens = lengths.cumsum(dim=0), torch.arange(self.tokens, device=device)
            self._mean_weights = ((tokens >= ends - lengths) & (tokens < ends)) / lengths
        return self._mean_weights


def positions(spans: Sequence[range]) -> np.ndarray:
    """Of the tokens of all the `spans`, end to end."""
    return np.concatenate([np.arange(span.start, span.stop) for span in spans])
