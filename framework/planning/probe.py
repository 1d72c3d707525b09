"""Measures the rates and the free memory of this machine's devices, for a forecast."""

import functools
import socket
import statistics
from collections.abc import Sequence
from dataclasses import replace

import torch

from framework.config.settings import PrecisionSettings, Settings
from framework.launch.cluster.device_assignment import assign_devices, this_machine
from framework.layout.placement import Placement, Workload
from framework.layout.traffic import Interconnect
from framework.model.ops import linear
from framework.pipeline.peak_flops import fastest, peak_flops
from framework.planning.devices import CPU_LAYER_SECONDS, GPU_INTERCONNECT, GPU_LAYER_SECONDS, Device
from framework.system.devices import free_bytes, is_gpu_with_bf16
from framework.system.terminal import print_warning_once

_PRODUCT_SHARE = 0.75
"""The share of a stage's time that goes to matrix products."""
_PROBES = 5
"""On a shared machine, one measurement can be off by a third."""
_GLOO_SHARE = 0.3
"""The share of a plain socket's rate that gloo reached, with its copies and sums. See experiments/planning."""
_SEGMENT_BYTES = 1 << 15
"""Few enough to fit into a socket's buffer, so that one thread can send them and then receive them."""


def probe_devices(
    settings: Settings, placement: Placement, workload: Workload, pp_ranks: Sequence[int]
) -> dict[int, Device]:
    """Returns the devices that these pipeline ranks would get on this machine, if they were all that it runs."""
    blocks = placement.grid.blocks
    flops = placement.rank_flops(workload)
    machine = this_machine(rank for pp_rank in pp_ranks for rank in blocks[pp_rank].ranks)
    assigned = assign_devices(placement, workload, settings.trainer, [machine])
    firsts = {pp_rank: assigned[blocks[pp_rank].first] for pp_rank in pp_ranks}

    # While the slowest rank on the CPU works, each of the others keeps its threads busy for a part of the time.
    on_cpu = [pp_rank for pp_rank, first in firsts.items() if first.device == "cpu"]
    slowest = max((flops[pp_rank] / firsts[pp_rank].threads for pp_rank in on_cpu), default=1.0)
    crowding = max(1.0, sum(flops[n] * len(blocks[n].ranks) for n in on_cpu) / slowest / machine.cores)

    devices = {}
    for pp_rank, first in firsts.items():
        device = _probe(first.device, first.threads, _dtype(settings.precision, first.device))
        sharing = sum(assigned[rank].device == first.device for rank in blocks[pp_rank].ranks)
        device = replace(device, memory_id=first.device, ranks_on_memory=sharing)
        devices[pp_rank] = device if device.is_gpu else device.faster(1 / crowding)
    return devices


def _dtype(precision: PrecisionSettings, device: str) -> torch.dtype:
    return getattr(torch, precision.resolved(is_gpu_with_bf16(torch.device(device))).dtype)


@functools.cache
def _probe(name: str, threads: int, dtype: torch.dtype) -> Device:
    torch.set_num_threads(threads)
    device = torch.device(name)
    is_gpu = device.type == "cuda"
    memory_bytes = _free_bytes(device)
    block = torch.ones(1 << 25, device=device)
    flops = _PRODUCT_SHARE * statistics.median(peak_flops(device, dtype) for _ in range(_PROBES))
    bandwidth = 2 * block.nbytes / fastest(block.mul_, 1.0)
    rates = is_gpu, is_gpu_with_bf16(device), flops, memory_bytes, bandwidth
    if is_gpu:
        return Device(torch.cuda.get_device_name(device), *rates, GPU_INTERCONNECT, GPU_LAYER_SECONDS)
    gloo_rate = _GLOO_SHARE * _loopback_rate()
    streaming = min(1.0, _streaming_rate(block) / bandwidth)
    interconnect = Interconnect(node_rate=gloo_rate, network_rate=gloo_rate)
    measured = Device("this machine's CPU", *rates, interconnect, CPU_LAYER_SECONDS, streaming)
    if threads > 1 and flops < _probe(name, 1, dtype).flops:
        print_warning_once("This machine is busy: more threads are slower than one. Predicted times will be too long.")
        return _probe(name, 1, dtype)
    return measured


def _streaming_rate(block: torch.Tensor) -> float:
    """The bytes a second at which the three products of a few tokens get through matrices that no cache holds."""
    weights, gradients = block.view(2, -1, 1024, 1024)
    tokens = torch.ones(8, 1024)

    def multiply() -> torch.Tensor:
        for weight in weights:
            linear.fast.forward(tokens, weight, None)
        for weight, gradient in zip(weights, gradients, strict=True):
            linear.fast.input_gradient(tokens, weight)
            linear.fast.weight_gradient(tokens, tokens, gradient, accumulate=True)
        return block

    return 2 * block.nbytes / fastest(multiply)  # A weight is read twice, and a gradient is read and written.


_free_bytes = functools.cache(free_bytes)


@functools.cache
def _loopback_rate() -> float:
    """The bytes a second that one thread both sends and receives by TCP, as a rank on a CPU must in a collective."""
    source, target = (torch.ones(1 << 25, dtype=torch.uint8) for _ in range(2))
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as sender,
        server.accept()[0] as receiver,
    ):
        sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def transfer() -> torch.Tensor:
            for sent, received in zip(*(t.view(-1, _SEGMENT_BYTES).numpy() for t in (source, target)), strict=True):
                sender.sendall(sent)
                receiver.recv_into(received, 0, socket.MSG_WAITALL)
            return target

        return source.nbytes / fastest(transfer)
