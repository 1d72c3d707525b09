"""A simulated GPU, on which a CPU build of torch runs the CUDA path unchanged.

    python -m tests.simulated_cuda run.py model=tiny

Its tensors have the device type `cuda` and live in host memory. CPU kernels compute, at once, under CUDA's rules: a
fault raises, and what would only cost time is written to a `Record`. It shows nothing about real kernels, their speed,
or the caching allocator's reuse of memory between streams.

| File          | Stands in for                                               |
| ------------- | ----------------------------------------------------------- |
| `device.cpp`  | the device type, its allocator and pinned memory            |
| `api.py`      | `torch.cuda`                                                |
| `streams.py`  | streams and events, whose order it checks                   |
| `kernels.py`  | ATen's CUDA kernels, and Inductor                           |
| `matmuls.py`  | cuBLAS                                                      |
| `flash.py`    | FlashAttention                                              |
| `nccl.py`     | NCCL                                                        |
"""

import os

GPUS, LIBRARY = "SIMULATED_GPUS", "SIMULATED_CUDA_LIBRARY"
"""The environment variables with the number of GPUs, and with the path of the compiled `device.cpp`."""


def is_active():
    return LIBRARY in os.environ


def install():
    from tests.simulated_cuda import api

    api.install()  # before the compiler is imported, which keeps the functions of `torch.cuda` that it finds
    from tests.simulated_cuda import kernels, nccl

    kernels.install()
    nccl.install()
