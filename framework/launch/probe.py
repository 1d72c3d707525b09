"""Measures the FLOP/s, memory bandwidth and free memory of this machine's devices, for a forecast."""

import functools

import torch

from framework.launch.forecast import Rates
from framework.pipeline.peak_flops import fastest, peak_flops
from framework.protocol.job import DeviceAssignment
from framework.settings import PrecisionSettings
from framework.system.devices import free_bytes, is_gpu_with_bf16

_PRODUCT_SHARE = 0.75
"""Of a stage's time, about this much goes to matrix products, and the rest to what lies between them."""


def probe(assignment: DeviceAssignment, precision: PrecisionSettings) -> Rates:
    return _probe(assignment, precision.resolved(is_gpu_with_bf16(torch.device(assignment.device))).dtype)


@functools.cache
def _probe(assignment: DeviceAssignment, dtype: str) -> Rates:
    torch.set_num_threads(assignment.threads)
    device, block = torch.device(assignment.device), torch.ones(1 << 25, device=assignment.device)
    return Rates(
        flops=_PRODUCT_SHARE * peak_flops(device, getattr(torch, dtype)),
        memory_bytes_per_second=2 * block.nbytes / fastest(block.mul_, 1.0),
        memory_bytes=free_bytes(device),
        is_gpu=device.type == "cuda",
        has_bf16=is_gpu_with_bf16(device),
    )
