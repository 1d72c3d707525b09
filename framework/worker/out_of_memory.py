"""Turns torch's out-of-memory error into advice."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from framework.errors import HorseshoeError

_CPU_ALLOCATOR = "DefaultCPUAllocator: can't allocate memory"
"""On a CPU, torch has no class for this error."""
_SHARD = (
    "raise parallelism.pp or parallelism.tp, raise parallelism.zero_stage or parallelism.ep under parallelism.dp, or "
    "choose peft=lora"
)


@contextmanager
def explaining_out_of_memory(device: torch.device, lengths: Callable[[], Sequence[int]]) -> Iterator[None]:
    """Names the setting to lower. `lengths` gives those of the samples in the largest microbatch so far, if any."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and _CPU_ALLOCATOR not in str(error):
            raise
        raise HorseshoeError(f"{device} is out of memory{_advice(lengths())}") from None


def _advice(lengths: Sequence[int]) -> str:
    if not lengths:
        return f" before the first step. To hold less of the model, {_SHARD}."
    tokens = sum(lengths)
    recompute = "set parallelism.recompute=true"
    if len(lengths) == 1:
        return (
            f", at one sample of {tokens:,} tokens. Lower data.max_length, raise parallelism.cp, or {recompute}; or "
            f"{_SHARD}."
        )
    return (
        f", at a microbatch of {tokens:,} tokens. Lower parallelism.microbatch_tokens, for example to {tokens // 2} "
        f"with parallelism.microbatches=auto, or {recompute}."
    )
