"""The simulated GPU finds each kind of fault that a real one has, and accepts the same code once it is right."""

import os
import threading

import pytest
import torch
import torch.distributed as dist

from tests.simulated_cuda.record import recording

pytestmark = [pytest.mark.cuda, pytest.mark.simulated]


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="cuda")


def test_mixed_devices_raise_but_for_a_scalar():
    with pytest.raises(RuntimeError, match="same device"):
        ones(3) + torch.ones(3)
    assert (ones(3) + torch.tensor(2.0)).tolist() == [3, 3, 3]


@pytest.mark.parametrize(
    "waits",
    [
        *(torch.Tensor.cpu, torch.Tensor.tolist, torch.Tensor.nonzero, torch.unique),
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x[torch.tensor([0, 1])],
        lambda x: x.copy_(torch.ones(3)),
        lambda x: x.repeat_interleave(x.long()),
        lambda x: torch.cuda.current_stream().record_event().query(),
    ],
)
def test_a_wait_for_the_gpu_is_recorded(waits):
    values = ones(3)
    with recording() as record:
        waits(values)
    assert len(record.syncs) == 1


def test_a_wait_in_the_backward_pass_is_recorded_and_one_in_the_background_is_not():
    values = ones(3).requires_grad_()
    values.register_hook(lambda gradient: gradient * gradient.sum().item())
    with recording() as record:
        (thread := threading.Thread(target=ones(3).cpu)).start()
        thread.join()
        assert record.syncs == []
        values.sum().backward()
    assert record.syncs == ["_local_scalar_dense"]


@pytest.mark.parametrize(("first", "second"), [("neg_", "sum"), ("sum", "neg_"), ("neg_", "neg_")])
def test_a_write_races_with_any_access_on_a_stream_that_has_not_waited(first, second):
    def on_two_streams(waits):
        values, side = ones(3), torch.cuda.Stream()
        torch.cuda.synchronize()
        getattr(values, first)()
        if waits:
            side.wait_event(torch.cuda.current_stream().record_event())
        with torch.cuda.stream(side):
            getattr(values, second)()

    on_two_streams(waits=True)
    with pytest.raises(RuntimeError, match=f"{second} races with {first}"):
        on_two_streams(waits=False)


def test_a_copy_to_the_host_is_there_only_after_a_wait():
    copy = ones(3).to("cpu", non_blocking=True)
    assert copy.isnan().all()
    torch.cuda.synchronize()
    assert copy.tolist() == [1, 1, 1]


def test_a_collective_races_until_it_is_waited_for_and_takes_only_its_own_device():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        group, values = dist.new_group([0], backend="nccl"), ones(3)
        work = dist.all_reduce(values, group=group, async_op=True)
        with pytest.raises(RuntimeError, match="sum races with allreduce"):
            values.sum()
        work.wait()
        assert values.sum() == 3
        with pytest.raises(RuntimeError, match="another device"):
            dist.all_reduce(torch.ones(3), group=group)
        with pytest.raises(RuntimeError, match="not contiguous"):
            dist.all_reduce(ones(3, 2).T, group=group)
        with pytest.raises(RuntimeError, match="got a CUDA tensor"):
            dist.all_reduce(values)
    finally:
        dist.destroy_process_group()


def test_fresh_memory_is_nan_and_freed_memory_cannot_be_read():
    values = torch.empty(3, device="cuda")
    assert values.isnan().all()
    values.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        values.sum()


def test_memory_is_counted():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    kept = ones(100) + 1
    assert torch.cuda.memory_allocated() - before == kept.nbytes
    assert torch.cuda.max_memory_allocated() - before == 2 * kept.nbytes


def flash(heads):
    starts = torch.tensor([0, len(heads)], dtype=torch.int32, device="cuda")
    sizes = starts, starts, len(heads), len(heads)
    return torch.ops.aten._flash_attention_forward(heads, heads, heads, *sizes, 0.0, True, False, scale=1.0)


def fp8_product(width):
    left, right = (ones(16, width).to(torch.float8_e4m3fn) for _ in range(2))
    return torch._scaled_mm(left, right.T, ones(16, 1), ones(1, 16), out_dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("kernel", "right", "wrong", "message"),
    [
        (lambda dtype: flash(ones(5, 2, 8, dtype=dtype)), torch.bfloat16, torch.float32, "fp16 and bf16"),
        (lambda size: flash(ones(5, 2, size, dtype=torch.bfloat16)), 16, 12, "multiple of 8"),
        (lambda dtype: ones(2, 2) @ ones(2, 2, dtype=dtype), torch.float32, torch.bfloat16, "same dtype"),
        (fp8_product, 32, 24, "divisible by 16"),
    ],
)
def test_a_kernel_refuses_what_the_real_one_does(kernel, right, wrong, message):
    kernel(right)
    with pytest.raises(RuntimeError, match=message):
        kernel(wrong)


def test_slow_paths_are_recorded():
    left = ones(8, 8, dtype=torch.bfloat16)
    with recording() as record:
        left @ ones(8, 16, dtype=torch.bfloat16)
        torch.ones(3).pin_memory().to("cuda", non_blocking=True)
        assert record.slow_paths == []
        left @ ones(8, 13, dtype=torch.bfloat16)
        torch.ones(3).to("cuda", non_blocking=True)
    assert set(record.slow_paths) == {"a matmul with a misaligned (8, 13)", "a copy with pageable memory"}


@pytest.mark.parametrize(("columns", "launches"), [(4, 1), (2, 3)])
def test_a_multi_tensor_operator_is_one_launch_only_for_dense_tensors(columns, launches):
    tensors = [ones(4, 4)[:, :columns] for _ in range(3)]
    with recording() as record:
        torch._foreach_zero_(tensors)
    assert record.launches == ["_foreach_zero_"] * launches


def test_a_forked_process_cannot_use_the_gpu_that_its_parent_has_used():
    ones(3)
    if (child := os.fork()) == 0:
        try:
            ones(3)
        except RuntimeError as error:
            os._exit(7 if "forked subprocess" in str(error) else 1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
