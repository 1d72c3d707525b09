"""Has the real Inductor and Triton compile every fused function for an H100, on a machine without a GPU.

    pip install triton==3.7.1
    python -m tests.simulated_cuda -m experiments.gpu.compile_for_h100

It compiles all that the kernel check calls, for each kernel with every candidate that Inductor would time, and runs
none. It fails if one does not compile, if another number of tokens would compile again, or if one is left out.
"""

import argparse
import math
import sys
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch._inductor import config
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.compiler import GPUTarget

from experiments.harness import markdown
from framework.config.composition import compose, read_settings, resolve
from framework.launch.checks.settings import check_settings
from framework.layout.memory import logit_rows
from framework.model.ops import cross_entropy, fp8, fusion, norm, qkv, rotation, swiglu
from framework.model.ops.kernels import FAST
from framework.model.ops.selection import CHECK_TOKENS
from framework.model.ops.trial_inputs import TrialInputs
from framework.model.ops.trials import TRIALS
from tests.simulated_cuda import api, kernels

MODELS = "", "model.architecture.qk_layernorm=false peft=lora"
OPERATIONS = "rms_norm", "split_qkv", "rotation", "swiglu", "cross_entropy", "fp8_linear"
OTHER_TOKENS = 2, 3, 16, 200, 4096, 16384, 20001
H100 = {
    "multi_processor_count": 132,
    "regs_per_multiprocessor": 65536,
    "max_threads_per_multi_processor": 2048,
    "warp_size": 32,
    "L2_cache_size": 50 << 20,
    "shared_memory_per_block_optin": 232448,
    "gcnArchName": "H100",
}


def pose_as_h100(compiled: list[CachingAutotuner]) -> None:
    """Tells Inductor and Triton what they ask of a card. Each kernel is added to `compiled`, and never loaded."""
    api.PROPERTIES.update(H100)
    torch.cuda._DeviceGuard = torch.cuda.device
    torch.cuda._exchange_device = lambda index: 0
    torch.cuda._maybe_exchange_device = lambda index: 0
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch._C._dynamo.guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device="cuda"
    )
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_active_torch_device=lambda: torch.device("cuda:0"),
    )
    triton.runtime.driver.set_active(driver)
    triton_helpers.set_driver_to_gpu = lambda: None
    config.use_static_cuda_launcher = False
    torch.compiler.config.force_disable_caches = True

    def precompile(kernel: CachingAutotuner, *_: Any, **__: Any) -> None:
        for candidate in kernel.configs:
            kernel._precompile_config(candidate)
        compiled.append(kernel)

    CachingAutotuner.precompile = precompile
    CachingAutotuner.run = lambda kernel, *arguments, **options: None
    torch._inductor.compile = kernels.real_compile


def trial_inputs(overrides: list[str]) -> TrialInputs:
    settings = read_settings(resolve(compose(["model=qwen3_1.7b", "model.path=null", *overrides])))
    param_index = check_settings(settings).model.param_index
    return TrialInputs(param_index, 1, 0, CHECK_TOKENS["cuda"], torch.bfloat16, torch.float32, torch.device("cuda:0"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="of Qwen3-1.7B's shape")
    overrides = parser.parse_args().overrides
    compiled: list[CachingAutotuner] = []
    pose_as_h100(compiled)
    # No values are needed, and a CPU would take minutes over these.
    fast = replace(FAST, fp8_linear=replace(FAST.fp8_linear, multiply=uninitialized_product))
    rows, faults, seen = [], [], set()

    class NotedKernel(fusion._Kernel):
        def __init__(self, function: Any, signature: fusion.Signature, *rest: Any) -> None:
            compiled.clear()
            super().__init__(function, signature, *rest)
            seen.add(function)
            name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
            _, (_, *token_shape) = signature[0]
            rows.extend([name, token_shape, *describe(kernel)] for kernel in compiled)
            most = logit_rows(token_shape[0], 1, api.MEMORY) if name.startswith("cross_entropy") else math.inf
            refused = [count for count in OTHER_TOKENS if count <= most and not self.takes(count)]
            faults.extend(f"{name} compiles again for {count} tokens" for count in refused)

    fusion._Kernel = NotedKernel
    with fusion.compiling():
        for model in MODELS:
            inputs = trial_inputs([*overrides, *model.split()])
            for operation in OPERATIONS:
                for trial in TRIALS[operation](inputs):
                    trial(getattr(fast, operation))

    holders = [vars(each) for each in (norm, qkv, rotation, swiglu, cross_entropy, fp8.fast)]
    fused = {each.__wrapped__ for holder in holders for each in holder.values() if is_fused(each)}
    faults += [f"{function.__module__}.{function.__name__} was not compiled" for function in fused - seen]
    print(markdown(["Function", "A token's input", "Kernel", "Candidates, as block/warps"], rows), *faults, sep="\n")
    return 1 if faults else 0


def uninitialized_product(left: fp8.Quantized, right: fp8.Quantized, fast_sum: bool) -> torch.Tensor:
    return left.scales.new_empty(len(left.values), len(right.values), dtype=torch.bfloat16)


def is_fused(value: Any) -> bool:
    return getattr(value, "__code__", None) is norm._forward.__code__


def describe(kernel: CachingAutotuner) -> tuple[str, str]:
    blocks = ("x".join(map(str, candidate.kwargs.values())) + f"/{candidate.num_warps}" for candidate in kernel.configs)
    return kernel.heuristic_type.name.lower(), " ".join(blocks)


if __name__ == "__main__":
    sys.exit(main())
