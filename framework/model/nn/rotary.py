"""Rotary position embeddings (RoPE): their frequencies, and the angles for a pack of samples."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from framework.model.nn.microbatch import positions
from framework.model.ops.padding import pad_rows
from framework.model.ops.rotation import Angles
from framework.model.spec.architecture import Architecture, GlobalAttention, RopeScaling
from framework.system.devices import to_device

Rope = tuple[float, RopeScaling | None, GlobalAttention | None]
"""All that may differ between layers. It begins with the base."""


def rope_of(layer: Architecture) -> Rope:
    return layer.rotary_base, layer.rope_scaling, layer.global_attention


class RotaryEmbedding:
    """Computes RoPE's angles. LongRoPE has other frequencies for a sample that exceeds the original context length."""

    def __init__(self, architecture: Architecture, device: torch.device) -> None:
        self._architecture = architecture
        size = architecture.rotary_size
        base, scaling, global_attention = rope_of(architecture)
        self._attention_factor = 1.0
        self._short_length = architecture.max_sequence_length
        self._short = self._long = 1.0 / base ** (torch.arange(0, size, 2, dtype=torch.float32, device=device) / size)
        if scaling:
            self._short, self._attention_factor = _scaled(size, base, scaling, 1, device)
            self._long = self._short
            if scaling.rope_type == "longrope":
                self._short_length = scaling.original_max_position_embeddings
                self._long, _ = _scaled(size, base, scaling, self._short_length + 1, device)
        if global_attention:
            for frequencies in self._short, self._long:
                frequencies[int(global_attention.rotated_share * size // 2) :].zero_()

    def angles(self, spans: Sequence[range], own: slice, rows: int) -> Angles:
        """The angles of the tokens `own` in a pack whose samples have the positions `spans`, padded to `rows`."""
        frequencies = self._short

        def own_rows(values: np.ndarray) -> Tensor:
            return to_device(pad_rows(torch.from_numpy(values[own, None]), rows), self._short.device)

        if self._long is not self._short:
            is_long = np.repeat([span.stop > self._short_length for span in spans], list(map(len, spans)))
            frequencies = torch.where(own_rows(is_long), self._long, self._short)
        radians = own_rows(positions(spans).astype(np.float32)) * frequencies
        model = self._architecture
        return Angles.of(radians, model.head_size, model.rotary_interleaved, self._attention_factor)


def _scaled(size: int, base: float, scaling: RopeScaling, length: int, device: torch.device) -> tuple[Tensor, float]:
    """The scaled frequencies for a sample of this length, and the factor on queries and keys, from `transformers`."""
    with torch.device("cpu") as cpu:  # Models are built on the meta device.
        # Imported only here, so that the ranks of a model without scaling start sooner.
        from transformers import PreTrainedConfig
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        config = PreTrainedConfig(hidden_size=size, num_attention_heads=1, max_position_embeddings=length)
        config.rope_parameters = {"rope_theta": base, **scaling.to_hf()}
        frequencies, attention_factor = ROPE_INIT_FUNCTIONS[scaling.rope_type](config, cpu, seq_len=length)
    return frequencies.to(device), attention_factor
