"""Rotary positions: their wavelengths, and the ways of stretching those."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from framework.model.nn.microbatch import positions
from framework.model.ops.rotation import Angles
from framework.model.spec.architecture import Architecture, RopeScaling
from framework.system.devices import to_device


class Rotary:
    def __init__(self, architecture: Architecture, device: torch.device) -> None:
        size, base, scaling = architecture.rotary_size, architecture.rotary_base, architecture.rope_scaling
        self._head_size, self._short_length = architecture.head_size, architecture.max_sequence_length
        self._interleaved = architecture.rotary_interleaved
        with device:
            frequencies = 1.0 / base ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
            self._short = self._long = _stretched(frequencies, base, scaling) if scaling else frequencies
            if scaling and scaling.rope_type == "longrope":
                self._short_length = scaling.original_max_position_embeddings
                self._long = frequencies / torch.tensor(scaling.long_factor)
        self._gain = _gain(scaling) if scaling else 1.0

    def angles(self, spans: Sequence[range]) -> Angles:
        """For samples with these positions."""
        device, frequencies = self._short.device, self._short
        if self._long is not self._short:
            is_long = np.repeat([span.stop > self._short_length for span in spans], list(map(len, spans)))
            frequencies = torch.where(to_device(is_long[:, None], device), self._long, self._short)
        radians = to_device(positions(spans).astype(np.float32)[:, None], device) * frequencies
        return Angles.of(radians, self._head_size, self._interleaved, self._gain)


def _stretched(frequencies: Tensor, base: float, scaling: RopeScaling) -> Tensor:
    """Llama 3 and YaRN both stretch long waves, leave short ones alone, and blend those between."""
    stretched, length, waves = frequencies / scaling.factor, scaling.original_max_position_embeddings, len(frequencies)
    match scaling.rope_type:
        case "linear":
            return stretched
        case "longrope":
            return frequencies / torch.tensor(scaling.short_factor)
        case "llama3":
            turns = length * frequencies / math.tau
            kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
            return torch.lerp(stretched, frequencies, kept.clamp(0, 1))
        case "yarn":  # It blends by a wave's number, from the one that turns beta_fast times within the old length.
            first, last = (
                waves * math.log(length / math.tau / n, base) for n in (scaling.beta_fast, scaling.beta_slow)
            )
            if scaling.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, 2 * waves - 1)
            blend = (torch.arange(waves) - first) / ((last - first) or 1e-3)
            return torch.lerp(frequencies, stretched, blend.clamp(0, 1))


def _gain(scaling: RopeScaling) -> float:
    """On queries and keys alike."""
    stretch = math.log(max(scaling.factor, 1))
    if scaling.rope_type == "yarn":
        return scaling.attention_factor or 1 + 0.1 * stretch
    if scaling.rope_type == "longrope":
        return scaling.attention_factor or math.sqrt(1 + stretch / math.log(scaling.original_max_position_embeddings))
    return 1.0
