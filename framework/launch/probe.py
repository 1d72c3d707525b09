"""Measures what this machine's devices sustain, for a forecast."""

import functools

import torch

from framework.forecast import Rates
from framework.pipeline.gauge import fastest, peak_flops
from framework.trainer.job import Seat

_PRODUCT_SHARE = 0.75
"""Of a stage's time, about this much goes to matrix products, and the rest to what lies between them."""


@functools.cache
def probe(seat: Seat) -> Rates:
    torch.set_num_threads(seat.threads)
    device, block = torch.device(seat.device), torch.ones(1 << 25, device=seat.device)
    return Rates(_PRODUCT_SHARE * peak_flops(device, torch.float32), 2 * block.nbytes / fastest(block.mul_, 1.0))
