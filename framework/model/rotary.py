"""Rotary positions: their wavelengths, the ways of stretching those, and the rotation itself."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from framework.model.architecture import Architecture, RopeScaling
from framework.model.kernels import Rotate

Rotation = Callable[[Tensor], Tensor]
"""Of the queries or the keys of one microbatch, which are tokens x heads x head size."""


class Rotary:
    def __init__(self, architecture: Architecture, device: torch.device) -> None:
        size, base, scaling = architecture.rotary_size, architecture.rotary_base, architecture.rope_scaling
        self._head_size, self._short_length = architecture.head_size, architecture.max_sequence_length
        neighbours, halves = (slice(0, size, 2), slice(1, size, 2)), (slice(size // 2), slice(size // 2, size))
        self._pairs = neighbours if architecture.rotary_interleaved else halves
        with device:
            frequencies = 1.0 / base ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
            self._short = self._long = _stretched(frequencies, base, scaling) if scaling else frequencies
            if scaling and scaling.rope_type == "longrope":
                self._short_length = scaling.original_max_position_embeddings
                self._long = frequencies / torch.tensor(scaling.long_factor)
        self._gain = _gain(scaling) if scaling else 1.0

    def rotation(self, spans: Sequence[range]) -> Rotation:
        """For samples with these positions."""
        angles = torch.cat([self._angles(span) for span in spans])[:, None, :]
        cos, sin = angles.new_ones(len(angles), 1, self._head_size), angles.sin() * self._gain
        cos[..., self._pairs[0]] = cos[..., self._pairs[1]] = angles.cos() * self._gain
        return lambda heads: Rotate.apply(heads, cos, sin, self._pairs)

    def _angles(self, span: range) -> Tensor:
        positions = torch.arange(span.start, span.stop, dtype=torch.float32, device=self._short.device)
        return torch.outer(positions, self._short if span.stop <= self._short_length else self._long)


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
