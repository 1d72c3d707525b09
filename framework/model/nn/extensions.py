"""Keeps Megatron from importing the CUDA extensions that it would use if they are installed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

UNUSED_EXTENSIONS = (
    *("transformer_engine", "apex", "flash_attn", "flash_attn_3", "flashattn_hopper", "flash_mla", "flashinfer"),
    *("deep_ep", "grouped_gemm", "nvidia_kitchen", "fla", "mamba_ssm", "modelopt"),
)
"""Importing some of them initialises CUDA, after which a forked process cannot use it. Horseshoe needs none."""


@contextmanager
def hiding_extensions() -> Iterator[None]:
    """In this context they seem not to be installed. Afterwards, users' code can import them as usual."""
    modules: dict[str, Any] = sys.modules
    hidden = [name for name in UNUSED_EXTENSIONS if name not in modules]
    modules.update(dict.fromkeys(hidden))
    try:
        yield
    finally:
        for name in hidden:
            del modules[name]
