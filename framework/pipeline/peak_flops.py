"""The peak FLOPs probe: it measures a device's matmul rate, in about a tenth of a second."""

import time
from collections.abc import Callable

import torch

from framework.model.ops import linear

_LONG_ENOUGH_S = 4e-3
"""A matmul that takes this long makes its launch overhead negligible."""


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Measures FLOP/s with torch's current threads. The matrix is random, as a GPU multiplies constant ones faster."""
    generator = torch.Generator(device).manual_seed(0)
    for size in 128, 256, 512, 1024, 2048, 4096, 8192:
        matrix = torch.randn(size, size, generator=generator, device=device).to(dtype)
        if (seconds := fastest(linear.fast.matmul, matrix, matrix)) > _LONG_ENOUGH_S:
            break
    return 2 * size**3 / seconds


def fastest(work: Callable[..., torch.Tensor], *arguments: object) -> float:
    """Times four calls of `work`, and returns the seconds of the fastest."""
    times = []
    for _ in range(4):
        started = time.perf_counter()
        float(work(*arguments).view(-1)[0])  # waits for a GPU
        times.append(time.perf_counter() - started)
    return min(times)
