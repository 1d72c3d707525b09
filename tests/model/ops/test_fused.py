"""The fused operations: RMSNorm, RoPE, SwiGLU and the cross-entropy."""

import pytest
import torch
import torch.nn.functional as F

from framework.model.ops import fusion
from framework.model.ops.kernels import FAST
from framework.model.ops.qkv import HeadNorms
from framework.model.ops.rotation import Angles
from tests.model.ops.oracles import BOTH, assert_same, error

both = pytest.mark.parametrize("kernels", BOTH.values(), ids=BOTH)


def no_all_reduce(tensor, operation):
    return tensor


@both
@pytest.mark.parametrize("shape", [(7, 1, 12), (5, 3, 12), (1, 12)])
def test_rms_norm_of_a_tensor_that_is_not_contiguous(kernels, shape):
    def by_hand(x, gain):
        return x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * gain

    assert_same(
        lambda x, gain: kernels.rms_norm(x[..., :8].transpose(0, -2), gain, 0.1, torch.float32),
        lambda x, gain: by_hand(x[..., :8].transpose(0, -2), gain),
        *(torch.randn(shape), torch.randn(8)),
    )


@both
def test_an_input_without_rows_is_accepted(kernels):
    rows = torch.ones(0, 8, requires_grad=True)
    gain = torch.ones(8, requires_grad=True)
    kernels.swiglu(kernels.rms_norm(rows, gain, 0.1, torch.float32)).sum().backward()
    assert (rows.grad.shape, gain.grad.tolist()) == ((0, 8), [0] * 8)


@both
def test_swiglu(kernels):
    assert_same(kernels.swiglu, lambda x: x[..., :5] * x[..., :5].sigmoid() * x[..., 5:], torch.randn(7, 1, 10))


@both
@pytest.mark.parametrize(("interleaved", "real", "imaginary"), [(True, [0, 2], [1, 3]), (False, [0, 1], [2, 3])])
def test_rotation_is_a_complex_product_and_leaves_the_other_channels_alone(kernels, interleaved, real, imaginary):
    radians = torch.randn(7, 2)

    def by_complex_numbers(x):
        rotated = torch.complex(x[..., real], x[..., imaginary]) * 1.5 * (1j * radians[:, None]).exp()
        result = x.clone()
        result[..., real] = rotated.real
        result[..., imaginary] = rotated.imag
        return result

    angles = Angles.of(radians, 6, interleaved, gain=1.5)
    assert_same(lambda x: kernels.rotation(x, angles), by_complex_numbers, torch.randn(7, 3, 6))


@both
@pytest.mark.parametrize("has_norms", [False, True])
def test_qkv_is_split_by_query_groups_and_only_queries_and_keys_are_normalized_and_rotated(kernels, has_norms):
    radians = torch.randn(7, 2)

    def ours(qkv, gains=None):
        norms = HeadNorms(*gains, 0.1) if has_norms else None
        return torch.cat(kernels.split_qkv(qkv, norms, Angles.of(radians, 4, interleaved=False)), dim=1)

    def by_hand(qkv, gains=(None, None)):
        def prepared(heads, gain):
            if has_norms:
                heads = heads / (heads.square().mean(-1, keepdim=True) + 0.1).sqrt() * gain
            rotated = torch.complex(heads[..., :2], heads[..., 2:]) * (1j * radians[:, None]).exp()
            return torch.cat([rotated.real, rotated.imag], dim=-1)

        heads = qkv.flatten(1, 2)
        query = heads[:, [0, 1, 2, 5, 6, 7]]
        key = heads[:, [3, 8]]
        value = heads[:, [4, 9]]
        return torch.cat([prepared(query, gains[0]), prepared(key, gains[1]), value], dim=1)

    assert_same(ours, by_hand, torch.randn(7, 2, 5, 4), *([torch.randn(2, 4)] if has_norms else []))


@both
@pytest.mark.parametrize(("dtype", "within"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-8)])
def test_cross_entropy_of_large_logits_overwrites_them_with_its_gradient(kernels, dtype, within):
    logits = (torch.randn(9, 50) * 5 + 100).to(dtype)
    targets = torch.randint(50, (9, 1))
    exact = logits.double().requires_grad_()
    scales = torch.randn(9, 1)
    expected = F.cross_entropy(exact, targets[:, 0], reduction="none")
    expected.backward(scales[:, 0].double())
    assert error(kernels.cross_entropy(logits.clone(), targets, None, no_all_reduce), expected.detach()) < 1e-6
    assert error(kernels.cross_entropy(logits, targets, scales, no_all_reduce), expected.detach()) < 1e-6
    assert error(logits, exact.grad) < within


@pytest.fixture
def compilations(monkeypatch):
    """The graphs that Inductor compiles from now on."""
    graphs = []
    compile_graph = torch._inductor.compile
    monkeypatch.setattr(torch._inductor, "compile", lambda *given: graphs.append(given[0]) or compile_graph(*given))
    return graphs


def test_the_fused_operations_compile_once_for_any_number_of_tokens(compilations):
    def run(tokens):
        rows = torch.randn(tokens, 8, requires_grad=True)
        FAST.rms_norm(rows, torch.ones(8, requires_grad=True), 0.1, torch.float32).sum().backward()
        FAST.swiglu(torch.randn(tokens, 10, requires_grad=True)).sum().backward()
        heads = torch.randn(tokens, 3, 6, requires_grad=True)
        FAST.rotation(heads, Angles.of(torch.randn(tokens, 2), 6, interleaved=True)).sum().backward()
        norms = HeadNorms(*torch.ones(2, 6, requires_grad=True), 0.1)
        angles = Angles.of(torch.randn(tokens, 3), 6, False)
        for each in norms, None:
            qkv = torch.randn(tokens, 2, 4, 6, requires_grad=True)
            sum(part.sum() for part in FAST.split_qkv(qkv, each, angles)).backward()
        FAST.cross_entropy(
            torch.randn(tokens, 50), torch.randint(50, (tokens, 1)), torch.randn(tokens, 1), no_all_reduce
        )
        matrix = torch.randn(tokens, 16).bfloat16()
        FAST.fp8_linear.quantize_rows(matrix)
        FAST.fp8_linear.quantize_transposed(matrix, FAST.fp8_linear.column_scales(matrix))

    run(7)
    run(5000)  # On a CPU, a sum over more than 4,096 rows gets a kernel of its own.
    compilations.clear()
    for tokens in 1, 2, 3, 8, 10, 16, 50, 1001, 70_001:  # Some equal a width.
        run(tokens)
    assert compilations == []
    FAST.swiglu(torch.randn(7, 22))
    assert len(compilations) == 1


def test_outside_the_check_a_new_variant_runs_uncompiled(compilations, monkeypatch):
    double = fusion.fused(lambda rows: 2 * rows)
    double(torch.ones(5, 3))
    monkeypatch.setattr(fusion, "_is_compiling", False)
    assert double(torch.ones(5, 4)).sum() == 40 and len(compilations) == 1


def test_a_kernel_is_not_used_for_rows_that_its_compiler_has_ruled_out():
    sign = fusion.fused(lambda rows: rows + 1 if rows.shape[0] < 100 else rows - 1)
    assert [sign(torch.zeros(rows, 3))[0, 0].item() for rows in (5, 200, 99, 100)] == [1, -1, 1, -1]


def test_a_kernel_from_the_cache_on_disk_keeps_the_assumptions_of_its_compiler(compilations, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    for _ in range(2):  # On a CPU, a sum over more than 4,096 rows gets a kernel of its own.
        total = fusion.fused(lambda rows: rows.sum(dim=0))
        assert [total(torch.ones(rows, 3))[0].item() for rows in (7, 5000)] == [7, 5000]
    assert len(compilations) == 4
