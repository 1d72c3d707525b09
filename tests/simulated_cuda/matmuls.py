"""cuBLAS: its rules for dtypes and layouts, and its sums in fp32."""

import torch

from tests.simulated_cuda.record import note


def _product(left, right):
    torch._check(left.dtype == right.dtype, lambda: "expected mat1 and mat2 to have the same dtype")
    wide = torch.promote_types(left.dtype, torch.float32)
    return left.to(wide) @ right.to(wide)


def _check_alignment(*matrices):
    """The fast kernels for 16 bits load 16 bytes at a time, from the start of each row or column."""
    for matrix in matrices:
        if matrix.itemsize == 2 and min(matrix.shape) > 1 and (max(matrix.stride()) % 8 or matrix.data_ptr() % 16):
            note("slow_paths", f"a matmul with a misaligned {tuple(matrix.shape)}")


def _store(result, left, right, out):
    out = result.to(left.dtype) if out is None else out.resize_(result.shape).copy_(result)
    _check_alignment(left, right, out)
    return out


def mm(left, right, *, out=None):
    return _store(_product(left, right), left, right, out)


def addmm(addend, left, right, out_dtype=None, *, beta=1, alpha=1, out=None):
    torch._check(addend.dtype in (left.dtype, out_dtype), lambda: "self and mat2 must have the same dtype")
    result = alpha * _product(left, right)
    return _store(result.add_(addend, alpha=beta) if beta else result, left, right, out)


def addmm_(addend, left, right, **factors):
    return addmm(addend, left, right, out=addend, **factors)


def scaled_mm(left, right, left_scales, right_scales, bias=None, scale_result=None, out_dtype=None, fast_accum=False):
    torch._check(left.stride(1) == right.stride(0) == 1, lambda: "cuBLASLt takes row-major times column-major")
    torch._check(left.shape[1] % 16 == right.shape[1] % 16 == 0, lambda: "The sizes must be divisible by 16")
    has_shapes = left_scales.shape == (len(left), 1) and right_scales.shape == (1, right.shape[1])
    is_contiguous = left_scales.is_contiguous() and right_scales.is_contiguous()
    torch._check(has_shapes and is_contiguous, lambda: "Invalid scaling configuration")
    return (left.float() @ right.float() * left_scales * right_scales).to(out_dtype)


KERNELS = {
    "mm": mm,
    "mm.out": mm,
    "addmm": addmm,
    "addmm.out": addmm,
    "addmm.dtype_out": addmm,
    "addmm_": addmm_,
    "_scaled_mm": scaled_mm,
}
