"""Frozen matrices in 4-bit NormalFloat (NF4), by `bitsandbytes`' quantizer.

A block never spans two rows, and a row's bytes are its codes and then its blocks' scales. So a matrix quantizes to the
same values however it is fused or sharded, and ZeRO shards it by rows like any other.
"""

import functools
import logging
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.model.spec.parameter import NF4_BLOCK, NF4_BLOCK_BYTES
from framework.system.imports import hiding_modules


@dataclass(frozen=True)
class NF4Columns:
    """The columns of a matrix that one rank has. It holds all the blocks that they touch."""

    start: int
    stop: int

    def __post_init__(self) -> None:
        import_bitsandbytes()  # before the threads that load weights need it

    @property
    def row_bytes(self) -> int:
        return self._blocks * NF4_BLOCK_BYTES

    def quantize(self, rows: Tensor) -> Tensor:
        """Packs these columns of whole rows into bytes."""
        width = self._blocks * NF4_BLOCK
        touched = rows[:, self.start - self._offset :][:, :width].float()
        padded = F.pad(touched, (0, width - touched.shape[1])).contiguous()
        codes, state = import_bitsandbytes().quantize_4bit(padded, blocksize=NF4_BLOCK, quant_type="nf4")
        return torch.cat([codes.view(len(rows), -1), state.absmax.view(len(rows), -1).view(torch.uint8)], dim=1)

    def dequantize(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """The inverse of `quantize`, for any leading axes."""
        functional = import_bitsandbytes()
        width = self._blocks * NF4_BLOCK
        rows = packed.detach().flatten(0, -2)
        codes = rows[:, : width // 2].contiguous()
        scales = rows[:, width // 2 :].contiguous().view(torch.float32)
        shape = torch.Size([len(rows), width])
        state = functional.QuantState(scales.flatten(), shape, blocksize=NF4_BLOCK, quant_type="nf4", dtype=dtype)
        matrix = functional.dequantize_4bit(codes.view(-1, 1), state).view(*packed.shape[:-1], width)
        return matrix[..., self._offset : self._offset + self.stop - self.start].contiguous()

    @property
    def _offset(self) -> int:
        return self.start % NF4_BLOCK

    @property
    def _blocks(self) -> int:
        return math.ceil(self.stop / NF4_BLOCK) - self.start // NF4_BLOCK


def rounded_to_nf4(matrix: Tensor) -> Tensor:
    """Returns the matrix after quantizing it to NF4 and back."""
    columns = NF4Columns(0, matrix.shape[1])
    return columns.dequantize(columns.quantize(matrix), torch.float32)


@functools.cache
def import_bitsandbytes() -> Any:
    """Imports it without the `kernels` library, with which it would download and run code that we have no use for."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    with hiding_modules(["kernels"]):
        from bitsandbytes import functional
    return functional
