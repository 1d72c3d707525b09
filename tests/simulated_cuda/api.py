"""The functions of `torch.cuda`, for cards that describe themselves as H100s."""

import contextlib
import os
from types import SimpleNamespace

import torch

from tests.simulated_cuda import GPUS, streams
from tests.simulated_cuda.streams import index_of, native

MEMORY = 85 * 10**9
PROPERTIES = {"name": "Simulated H100", "major": 9, "minor": 0, "total_memory": MEMORY}


def get_device_properties(device=None):
    return SimpleNamespace(**PROPERTIES, uuid=f"simulated-{index_of(device)}")


class DeviceContext(contextlib.nullcontext):
    """Torch enters it around work that names its device anyway."""


def resize_storage(storage, size):
    resize = native.resize_storage if storage.device.type == "cuda" else torch._C.StorageBase.resize_
    resize(storage, size)
    return storage


def install():
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        is_available=lambda: True,
        device_count=lambda: int(os.environ[GPUS]),
        device=DeviceContext,
        current_device=lambda: native.current_device(),
        set_device=lambda device: native.set_device(index_of(device)),
        get_device_properties=get_device_properties,
        is_bf16_supported=lambda including_emulation=True: True,
        # Memory
        empty_cache=lambda: None,
        mem_get_info=lambda device=None: (MEMORY - native.memory_allocated(), MEMORY),
        memory_allocated=lambda device=None: native.memory_allocated(),
        max_memory_allocated=lambda device=None: native.max_memory_allocated(),
        reset_peak_memory_stats=lambda device=None: native.reset_peak_memory_stats(),
        # The CPU's kernels draw from the CPU's generator.
        manual_seed=lambda seed: None,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        # Streams
        Stream=streams.Stream,
        Event=streams.Event,
        stream=streams.stream,
        default_stream=streams.default_stream,
        current_stream=streams.current_stream,
        is_current_stream_capturing=lambda: False,
        synchronize=lambda device=None: streams.synchronize("torch.cuda.synchronize", device),
        set_sync_debug_mode=lambda mode: setattr(streams, "sync_debug_mode", mode),
    )
    torch.cuda.nccl.version = lambda: (0, 0, 0)
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.UntypedStorage.resize_ = resize_storage
