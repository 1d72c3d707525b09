"""The wavelengths of rotary positions, and the ways of stretching them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from framework.model.architecture import Architecture


@dataclass(frozen=True)
class Rotary:
    frequencies: Tensor
    gain: float = 1.0
    """On queries and keys alike."""

    @classmethod
    def of(cls, architecture: Architecture) -> "Rotary":
        """Llama 3 and YaRN both stretch long waves, leave short ones alone, and blend those between."""
        size, base, scaling = architecture.kv_channels, architecture.rotary_base, architecture.rope_scaling
        frequencies = 1.0 / base ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
        if scaling is None:
            return cls(frequencies)
        stretched, length = frequencies / scaling.factor, scaling.original_max_position_embeddings
        if scaling.rope_type == "linear":
            return cls(stretched)
        if scaling.rope_type == "llama3":
            turns = length * frequencies / (2 * math.pi)
            kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
            return cls(torch.lerp(stretched, frequencies, kept.clamp(0, 1)))

        # YaRN blends by a wave's number, from the one that turns beta_fast times within the old length.
        first, last = (size / 2 * math.log(length / math.tau / n, base) for n in (scaling.beta_fast, scaling.beta_slow))
        if scaling.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, size - 1)
        blend = (torch.arange(size // 2) - first) / ((last - first) or 1e-3)
        gain = scaling.attention_factor or 1 + 0.1 * math.log(max(scaling.factor, 1))
        return cls(torch.lerp(frequencies, stretched, blend.clamp(0, 1)), gain)
