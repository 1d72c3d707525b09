"""Gives every operator a CUDA kernel: its CPU kernel, run on the same memory, under CUDA's rules."""

import sys
from types import ModuleType

import torch
import torch._inductor
from torch import Tensor

from tests.simulated_cuda import flash, matmuls
from tests.simulated_cuda.record import note
from tests.simulated_cuda.streams import current_stream, delay_download, index_of, native, synchronize

OWN_KERNELS = flash.KERNELS | matmuls.KERNELS
ALSO_ON_CUDA = "copy_", "_grouped_mm", "split_with_sizes_copy.out", *OWN_KERNELS
"""Besides the `_foreach_` operators, these have a kernel for CUDA, but no special one for the CPU."""
SYNCHRONIZING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive"),
}
INDEXING = {"index", "index_put_", "_index_put_impl_"}

_libraries = []
real_compile = torch._inductor.compile


def map_tensors(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, each) for key, each in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        mapped = [map_tensors(function, each) for each in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    return value


def tensors_in(value):
    found = []
    map_tensors(found.append, value)
    return found


def launch(name, compute, args, kwargs, outputs=(), mixes_devices=False):
    """Calls `compute` with the tensors as CPU tensors, and moves what it returns to the GPU."""
    tensors = tensors_in((args, kwargs))
    on_gpu = [tensor for tensor in tensors if tensor.is_cuda]
    device = on_gpu[0].device if on_gpu else torch.device("cuda", index_of(kwargs.get("device")))
    for tensor in tensors:
        if tensor.device != device and (tensor.is_cuda or tensor.ndim) and not mixes_devices:
            raise RuntimeError(f"Expected all tensors on the same device, but {name} got {device} and {tensor.device}")
    note("launches", name)

    aliases = {id(tensor): native.on_host(tensor) for tensor in on_gpu}
    args, kwargs = map_tensors(lambda tensor: aliases.get(id(tensor), tensor), (args, kwargs))
    result = compute(*args, **(kwargs | {"device": "cpu"} if "device" in kwargs else kwargs))
    written = [tensor for tensor in outputs if tensor.is_cuda]
    for tensor in written:
        if tensor.shape != aliases[id(tensor)].shape:  # The kernel has resized its `out`.
            native.on_host(tensor.resize_(aliases[id(tensor)].shape)).copy_(aliases[id(tensor)])
    written += [tensor for tensor in on_gpu if not tensor.is_inference() and aliases[id(tensor)]._version]

    originals = {id(aliases.get(id(tensor), tensor)): tensor for tensor in [*on_gpu, *outputs]}

    def to_gpu(value):
        if id(value) in originals:
            return originals[id(value)]
        written.append(torch.empty_like(value, device=device))
        native.on_host(written[-1]).copy_(value)
        return written[-1]

    result = map_tensors(to_gpu, result)
    current_stream(device).enqueue(name, reads=on_gpu, writes=written)
    return result


def _after_copy(target, source, non_blocking=False):
    if target.is_cuda == source.is_cuda:
        return
    on_host, on_gpu = (source, target) if target.is_cuda else (target, source)
    if not non_blocking:
        synchronize("a blocking copy", on_gpu.device)
    elif on_host.numel() and not on_host.is_pinned():
        note("slow_paths", "a copy with pageable memory")
    elif target is on_host:
        delay_download(target, on_gpu.device)


def _is_one_launch(name, args):
    """Whether a multi-tensor operator takes its fast path, which needs dense tensors of one dtype."""
    lists = [each for each in args if isinstance(each, list) and each and isinstance(each[0], Tensor)]
    dtypes = [{tensor.dtype for tensor in tensors} for tensors in lists]
    if name != "_foreach_copy_":
        dtypes = [set().union(*dtypes)]
    return all(len(each) == 1 for each in dtypes) and all(tensor.is_contiguous() for tensor in tensors_in(lists))


def _kernel(namespace, name):
    base, _, overload = name.partition(".")

    def run(*args, **kwargs):
        operator = getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")
        parameters = operator._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        outputs = tensors_in([given.get(parameter.name) for parameter in parameters if parameter.is_write])
        tensor_names = [parameter.name for parameter in parameters if parameter.type == torch.TensorType.get()]
        if any(isinstance(given.get(each), int | float) for each in tensor_names):
            operator = operator.overloadpacket  # The dispatcher has unwrapped a number, which another overload takes.
        mixes_devices = base == "copy_" or (base in INDEXING and args[0].is_cuda)
        result = launch(base, OWN_KERNELS.get(name, operator), args, kwargs, outputs, mixes_devices)

        if base == "copy_":
            _after_copy(*args, **kwargs)
        elif base in SYNCHRONIZING or (base == "repeat_interleave" and given.get("output_size") is None):
            synchronize(base)
        elif base in INDEXING and any(x.dtype == torch.bool or (x.is_cpu and x.ndim) for x in tensors_in(args[1])):
            synchronize("indexing by a mask, or by indices on the host")
        elif base.startswith("_foreach_") and not _is_one_launch(base, args):
            for _ in args[0][1:]:
                note("launches", base)
        return result

    return run


def simulated_compile(graph, example_inputs, options=None):
    """Stands in for Inductor. The whole graph is one launch, whose intermediate results take no memory on the GPU."""
    name = f"fused{[tuple(each.shape[1:]) for each in tensors_in(example_inputs)]}"
    note("compilations", name)
    for node in graph.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", torch.device("cpu"))
    graph.recompile()

    def compute(*arguments):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return graph(*arguments)

    return lambda *arguments: launch(name, compute, arguments, {})


def install():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    aten = torch.library.Library("aten", "IMPL")
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace != "aten" or has_kernel(qualified, "CUDA") or has_kernel(qualified, "CompositeImplicitAutograd"):
            continue
        if has_kernel(qualified, "CPU") or name in ALSO_ON_CUDA or name.startswith("_foreach_"):
            aten.impl(name, _kernel("aten", name), "CUDA")

    sys.modules["bitsandbytes.backends.cuda.ops"] = ModuleType("ops")  # It would call its CUDA library.
    bitsandbytes = torch.library.Library("bitsandbytes", "IMPL")
    for name in "quantize_4bit", "dequantize_4bit":
        bitsandbytes.impl(name, _kernel("bitsandbytes", name), "CUDA")
    _libraries.extend([aten, bitsandbytes])  # Their kernels go when they do.
    torch._inductor.compile = simulated_compile
    torch.compile = lambda function=None, **options: function or (lambda decorated: decorated)  # It runs uncompiled.
