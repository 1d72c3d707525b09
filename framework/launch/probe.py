"""Measures what this machine's devices sustain, for a forecast."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

from framework.forecast import Rates
from framework.trainer.job import Seat

_PRODUCT_SHARE = 0.75
"""Of a stage's time, about this much goes to matrix products, and the rest to what lies between them."""


@functools.cache
def probe(seat: Seat) -> Rates:
    torch.set_num_threads(seat.threads)
    size = 768 if seat.device == "cpu" else 4096
    matrix, product, block = (torch.ones(shape, device=seat.device) for shape in ((size, size),) * 2 + ((1 << 25,),))

    def seconds(work: Callable[[], torch.Tensor]) -> float:
        samples = []
        for _ in range(15):
            started = time.perf_counter()
            float(work().view(-1)[0])  # waits for a GPU
            samples.append(time.perf_counter() - started)
        return statistics.median(samples)

    return Rates(
        flops=_PRODUCT_SHARE * 2 * size**3 / seconds(lambda: torch.mm(matrix, matrix, out=product)),
        memory_bytes_per_second=2 * block.nbytes / seconds(lambda: block.mul_(1.0)),
    )
