"""Gaussian noise on what the edge sends. It gives no formal guarantee; `horseshoe audit` measures what it does."""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Noise:
    level: float = 0.0
    """The standard deviation, as a multiple of each token's root mean square."""
    key: str = ""
    """The seed's secret part. A cloud that knew it could draw the same noise and subtract it."""

    def add_to(self, tensor: Tensor) -> Tensor:
        """Adds noise that is seeded by the key and the tensor's values, so that a run can be repeated."""
        if not self.level:
            return tensor
        values = tensor.float()
        seed = hashlib.sha256(self.key.encode() + values.cpu().numpy().tobytes()).digest()
        drawn = np.random.default_rng(int.from_bytes(seed)).standard_normal(values.shape, dtype=np.float32)
        sizes = values.square().mean(dim=1, keepdim=True).sqrt()
        return (values + self.level * sizes * torch.from_numpy(drawn).to(tensor.device)).to(tensor.dtype)
