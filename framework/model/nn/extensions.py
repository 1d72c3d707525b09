"""Keeps Megatron from importing the CUDA extensions that it would use if they are installed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

UNUSED_EXTENSIONS = (
    *("transformer_engine", "apex", "flash_attn", "flash_attn_3", "flashattn_hopper", "flash_mla", "flashinfer"),
    *("deep_ep", "grouped_gemm", "nvidia_kitchen", "fla", "mamba_ssm", "modelopt"),
)
"""Extensions that Horseshoe does not need. Importing some initializes CUDA, which a forked process then cannot use."""


@contextmanager
def hiding_extensions() -> Iterator[None]:
    """Makes `UNUSED_EXTENSIONS` fail to import inside this context. Afterwards, user code can import them."""
    modules: dict[str, Any] = sys.modules
    hidden = [name for name in UNUSED_EXTENSIONS if name not in modules]
    modules.update(dict.fromkeys(hidden))
    try:
        yield
    finally:
        for name in hidden:
            del modules[name]
