"""NCCL, as gloo on the same memory. Each group has a stream of its own, which `wait` orders before the current one."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from tests.simulated_cuda.kernels import map_tensors, tensors_in
from tests.simulated_cuda.record import note
from tests.simulated_cuda.streams import Event, Stream, current_stream, native

COLLECTIVES = "allreduce reduce allgather all_gather_single reduce_scatter_single all_to_all_single broadcast send recv"
_streams = {}


@dataclass
class Work:
    in_gloo: dist.Work
    done: Event

    def wait(self):
        self.in_gloo.wait()
        current_stream().wait_event(self.done)


def _checked(name, collective):
    def run(group, *arguments):
        tensors, stream = tensors_in(arguments), _streams.get(group)
        if stream is None:
            torch._check(all(tensor.is_cpu for tensor in tensors), lambda: f"gloo's {name} got a CUDA tensor")
            return collective(group, *arguments)
        for tensor in tensors:
            torch._check(tensor.device == stream.device, lambda: f"NCCL's {name} got a tensor of another device")
            torch._check(tensor.is_contiguous(), lambda: f"NCCL's {name} got a tensor that is not contiguous")
        note("launches", f"nccl.{name}")
        stream.wait_event(current_stream().record_event())
        stream.enqueue(name, reads=tensors, writes=[] if name == "send" else tensors_in(arguments[0]))
        return Work(collective(group, *map_tensors(native.on_host, arguments)), stream.record_event())

    return run


def install():
    new_gloo_group = dist.new_group

    def new_group(ranks=None, timeout=None, backend=None):
        group = new_gloo_group(ranks, timeout, "gloo")
        if backend == "nccl" and isinstance(group, dist.ProcessGroup):
            _streams[group] = Stream()
        return group

    dist.new_group = new_group
    for name in COLLECTIVES.split():
        setattr(dist.ProcessGroup, name, _checked(name, getattr(dist.ProcessGroup, name)))
