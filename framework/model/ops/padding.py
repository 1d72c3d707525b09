"""Pads tensors and their sizes."""

import torch.nn.functional as F
from torch import Tensor

ALIGNMENT = 8
"""A GPU's fast kernels load 16 bytes at a time, so the rows of a 16-bit matrix need a multiple of this length."""


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def pad_rows(tensor: Tensor, rows: int) -> Tensor:
    """Pads or cuts `tensor` to this number of rows. If it has them already, nothing is copied."""
    return tensor if len(tensor) == rows else F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, rows - len(tensor)))
