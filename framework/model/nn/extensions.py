"""Keeps Megatron and `transformers` from importing the CUDA extensions that they would use if they are installed."""

from contextlib import AbstractContextManager

from framework.system.imports import hiding_modules

UNUSED_EXTENSIONS = (
    *("transformer_engine", "apex", "flash_attn", "flash_attn_3", "flashattn_hopper", "flash_mla", "flashinfer"),
    *("deep_ep", "grouped_gemm", "nvidia_kitchen", "fla", "mamba_ssm", "causal_conv1d", "modelopt"),
)
"""Extensions that Horseshoe does not need. Importing some initializes CUDA, which a forked process then cannot use."""


def hiding_extensions() -> AbstractContextManager[None]:
    return hiding_modules(UNUSED_EXTENSIONS)
