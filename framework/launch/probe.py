"""Measures what this machine's devices sustain, for a forecast."""

import functools

import torch

from framework.devices import free_bytes, is_gpu_with_bf16
from framework.forecast import Rates
from framework.pipeline.gauge import fastest, peak_flops
from framework.settings import PrecisionSettings
from framework.trainer.job import Seat

_PRODUCT_SHARE = 0.75
"""Of a stage's time, about this much goes to matrix products, and the rest to what lies between them."""


def probe(seat: Seat, precision: PrecisionSettings) -> Rates:
    return _probe(seat, precision.resolved(is_gpu_with_bf16(torch.device(seat.device))).dtype)


@functools.cache
def _probe(seat: Seat, dtype: str) -> Rates:
    torch.set_num_threads(seat.threads)
    device, block = torch.device(seat.device), torch.ones(1 << 25, device=seat.device)
    return Rates(
        flops=_PRODUCT_SHARE * peak_flops(device, getattr(torch, dtype)),
        memory_bytes_per_second=2 * block.nbytes / fastest(block.mul_, 1.0),
        memory_bytes=free_bytes(device),
        is_gpu=device.type == "cuda",
        has_bf16=is_gpu_with_bf16(device),
    )
