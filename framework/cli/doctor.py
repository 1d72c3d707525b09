"""Checks this machine: each fast kernel against its reference, and a round of collectives between its devices.

With link.address, it checks the connection to a waiting cloud instead: name, proxy, TLS, versions, delay and rate.
It exits with 1 if a result is wrong, or the collectives or the link fail. A kernel that cannot run here is no failure.
"""

import os
import platform
import shutil
import sysconfig
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from framework.cli.overrides import parser_with_overrides, settings_from
from framework.config.settings import Settings
from framework.distributed.precision import Precision
from framework.errors import Refused
from framework.launch.checks.settings import check_device
from framework.launch.collectives import try_collectives
from framework.launch.rank.fork_server import start_fork_server
from framework.link.addresses import check_link, read_access
from framework.link.diagnosis import diagnose
from framework.model.hf.source import find_model
from framework.model.ops.kernels import FAST, REFERENCE, Kernels
from framework.model.ops.selection import CHECK_TOKENS, Comparison, Status, compare, operations_of
from framework.model.ops.trial_inputs import TrialInputs
from framework.model.ops.trials import TRIALS
from framework.model.spec.parameter_index import ParameterIndex
from framework.pipeline.peak_flops import fastest, peak_flops
from framework.reports.tables import amount, table
from framework.runs import exit_codes
from framework.system.devices import gpu_bytes, is_gpu_with_bf16
from framework.system.terminal import console, print_error, print_warning, printable
from framework.system.versions import versions

_DEFAULTS = ["trainer.timeout_s=90"]
_LINK_TIMEOUT_S = 15.0
_DEFAULT_MODEL = ["model=qwen3_0.6b", "model.path=null"]
"""A model with realistic widths that needs no download."""


def main(arguments: Sequence[str]) -> int:
    options = parser_with_overrides("doctor", __doc__).parse_intermixed_args(arguments)
    names_a_model = any(each.partition("=")[0] in ("model", "model.path", "+exp") for each in options.overrides)
    options.overrides = [*_DEFAULTS, *([] if names_a_model else _DEFAULT_MODEL), *options.overrides]
    settings = settings_from(options)
    if settings.link.address or settings.link.certs:
        return _show_link(settings)
    model = find_model(settings.model).param_index
    check_device(settings.trainer)
    start_fork_server()
    gpus = [] if settings.trainer.device == "cpu" else [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = gpus or ["cpu"]

    console().print(printable(_versions()), end="\n\n")
    console().print(table(["device", "kind"], [(device, _describe(torch.device(device))) for device in devices]))
    if gpus:
        _check_triton()
    kinds = {_describe(torch.device(device)): device for device in reversed(devices)}
    comparisons = [each for device in kinds.values() for each in _show_kernels(model, settings, torch.device(device))]
    wrong = [f"the fast {each.operation}" for each in comparisons if each.status is Status.MISMATCH]
    wrong += _show_collectives(devices * 2 if len(devices) == 1 else devices, settings.trainer.timeout_s)
    if wrong:
        print_error(f"Wrong results came from {', '.join(wrong)}. A run replaces such a kernel, but no collective.")
        return exit_codes.FAILED
    console().print("\nAll checks passed.")
    return exit_codes.FINISHED


def _show_link(settings: Settings) -> int:
    link = replace(settings.link, site="edge")
    check_link(link, has_link=True)
    try:
        for check, finding in diagnose(read_access(link), min(settings.trainer.timeout_s, _LINK_TIMEOUT_S)):
            console().print(printable(f"{check:<9} {finding}"))
    except Refused as error:
        print_error(error)
        return exit_codes.FAILED
    console().print("\nThe connection to the cloud works.")
    return exit_codes.FINISHED


def _versions() -> str:
    found = versions("triton")
    if torch.cuda.device_count():
        found |= {"CUDA": str(torch.version.cuda), "NCCL": ".".join(map(str, torch.cuda.nccl.version()))}
    return ", ".join(f"{name} {version}" for name, version in found.items())


def _check_triton() -> None:
    """Warns if Triton lacks what it needs to build a Python extension, as it does for each kernel's launch."""
    needs = {
        "a C compiler (install gcc, or set CC)": "CC" in os.environ or shutil.which("gcc") or shutil.which("clang"),
        "Python.h (install python3-dev)": Path(sysconfig.get_path("include"), "Python.h").exists(),
    }
    if missing := [need for need, is_there in needs.items() if not is_there]:
        print_warning(f"Triton compiles the fused kernels, and cannot find {' or '.join(missing)}.")


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"{torch.cuda.get_device_name(device)}, sm_{major}{minor}, {amount(gpu_bytes(device), 'B')}"
    cores = len(os.sched_getaffinity(0))
    memory = amount(psutil.virtual_memory().total, "B")
    return f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {cores} cores, {memory}"


def _show_kernels(model: ParameterIndex, settings: Settings, device: torch.device) -> list[Comparison]:
    """Compares and times the model's kernels, and also those for fp8 and for experts."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    say = console().print
    precision = Precision(settings.precision.resolved(is_gpu_with_bf16(device)))
    tokens = CHECK_TOKENS[device.type]
    inputs = TrialInputs(model, settings.parallelism.tp, 0, tokens, precision.dtype, precision.param_dtype, device)
    peak = amount(peak_flops(device, precision.dtype), "FLOP/s")
    say(f"\nKernels on {device} in {precision.settings.name}, whose products reach {peak}.")
    say(f"Times are forward and backward, for {tokens:,} tokens of width {inputs.model.hidden_size:,}.\n", style="dim")

    comparisons = []
    rows = []
    with console(stderr=True).status("") as progress:
        for operation in dict.fromkeys([*operations_of(inputs, fp8=True), "grouped_linear"]):
            progress.update(f"Compiling and comparing {operation}")
            given = replace(inputs, dtype=torch.bfloat16) if operation == "fp8_linear" else inputs
            comparisons.append(compare(operation, given))
            rows.append(_row(comparisons[-1], given))
    say(table(["operation", "fast", "error", "reference ms", "fast ms", "speed-up"], rows))
    for comparison in comparisons:
        if comparison.status is not Status.OK:
            say(printable(f"Here {comparison}."), style="dim")
    return comparisons


def _row(comparison: Comparison, inputs: TrialInputs) -> list[str]:
    def milliseconds(kernels: Kernels) -> float:
        implementation = getattr(kernels, comparison.operation)
        trials = TRIALS[comparison.operation](inputs)
        return 1e3 * sum(fastest(lambda trial: trial(implementation)[-1].flatten(), trial) for trial in trials)

    reference = milliseconds(REFERENCE)
    if comparison.status is Status.MISSING:
        return [comparison.operation, comparison.status, "-", f"{reference:.2f}", "-", "-"]
    fast = milliseconds(FAST)
    figures = f"{comparison.error:.1e}", f"{reference:.2f}", f"{fast:.2f}", f"{reference / fast:.1f}x"
    return [comparison.operation, comparison.status, *figures]


def _show_collectives(devices: Sequence[str], timeout_s: float) -> list[str]:
    """Runs and prints the collectives, and returns the names of those with wrong results."""
    backend = "gloo" if devices[0] == "cpu" else "NCCL"
    console().print(f"\nCollectives by {backend}, between ranks on {', '.join(devices)}.\n")
    collectives = try_collectives(devices, timeout_s)
    rows = [
        (each.name, Status.OK if each.is_right else Status.MISMATCH, f"{each.bytes_per_second / 1e9:.2f}")
        for each in collectives
    ]
    console().print(table(["collective", "result", "GB/s"], rows))
    return [each.name for each in collectives if not each.is_right]
