"""The matmuls of linear layers: dense, in fp8, and grouped over experts."""

import pytest
import torch

from framework.model.ops.experts import Permutation
from framework.model.ops.kernels import FAST, REFERENCE, WeightCopies
from tests.model.ops.oracles import BOTH, assert_same, error

both = pytest.mark.parametrize("kernels", BOTH.values(), ids=BOTH)
too_old = pytest.mark.skipif(torch.__version__ < "2.12", reason="on a CPU, torch 2.11 has no fp8 product by rows")
both_in_fp8 = pytest.mark.parametrize("kernels", [REFERENCE, pytest.param(FAST, marks=too_old)], ids=BOTH)


def errors(kernel, inputs, weight, gradient):
    """The relative errors of the forward pass, the input gradient and the weight gradient, against float64."""
    bias = torch.randn(len(weight)).to(inputs.dtype)
    total = torch.full(weight.shape, torch.nan)
    prepared = kernel.prepare(weight, inputs.dtype)
    kernel.weight_gradient(gradient, inputs, total, accumulate=False)
    kernel.weight_gradient(gradient, inputs, total, accumulate=True)
    results = kernel.forward(inputs, prepared, bias), kernel.input_gradient(gradient, prepared), total
    assert [result.dtype for result in results] == [inputs.dtype, inputs.dtype, torch.float32]
    x = inputs.double()
    w = weight.double()
    g = gradient.double()
    return list(map(error, results, (x @ w.T + bias, g @ w, 2 * g.T @ x)))


def operands(dtype, tokens=45, width=72, outputs=40):
    """Returns inputs, a weight and an output gradient, none of whose sizes is a multiple of 16."""
    torch.manual_seed(0)
    return torch.randn(tokens, width).to(dtype), torch.randn(outputs, width), torch.randn(tokens, outputs).to(dtype)


@both
@pytest.mark.parametrize(("dtype", "within"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-8), (torch.half, 2**-11)])
def test_dense_matmuls(kernels, dtype, within):
    assert max(errors(kernels.linear, *operands(dtype))) < within


@pytest.mark.parametrize("tokens", [1, 29, 64, 65])
def test_a_large_weight_with_few_tokens(tokens):
    inputs, weight, gradient = operands(torch.float32, tokens, width=300, outputs=416)
    assert max(errors(FAST.linear, inputs, weight, gradient)) < 1e-6
    wider = torch.zeros(tokens, 424)
    FAST.linear.matmul(inputs, weight.T, out=wider[:, :416])
    assert error(wider[:, :416], inputs.double() @ weight.double().T) < 1e-6 and not wider[:, 416:].any()


@both
def test_a_small_weight_gradient_is_not_lost_in_a_large_sum(kernels):
    total = torch.full((1, 1), 4096.0)
    one = torch.ones(1, 1, dtype=torch.bfloat16)
    kernels.linear.weight_gradient(one, one, total, accumulate=True)
    assert total.item() == 4097


@both_in_fp8
@pytest.mark.parametrize("magnitude", [1.0, 1e-8, 1e6])
def test_fp8_has_the_error_of_three_bits_at_any_magnitude(kernels, magnitude):
    """Rounding to three bits is off by 2.7% in the mean square, and a product of two such numbers by 3.8%."""
    inputs, weight, gradient = operands(torch.bfloat16)
    measured = errors(kernels.fp8_linear, inputs * magnitude, weight / magnitude, gradient * magnitude)
    assert measured == pytest.approx([0.038] * 3, abs=0.004)


@both_in_fp8
def test_in_fp8_an_outlier_or_a_row_of_zeros_harms_no_other_token(kernels):
    inputs, weight, _ = operands(torch.bfloat16)
    prepared = kernels.fp8_linear.prepare(weight, torch.bfloat16)
    spoiled = inputs.clone()
    spoiled[0] = 0
    spoiled[1] = 1e9
    plain, beside = (kernels.fp8_linear.forward(rows, prepared, None) for rows in (inputs, spoiled))
    assert torch.equal(plain[2:], beside[2:]) and not beside[0].any() and beside[1].isfinite().all()


@both
@pytest.mark.parametrize(("dtype", "within"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-8)])
def test_each_row_is_multiplied_by_its_own_experts_matrix(kernels, dtype, within):
    experts = torch.tensor([1] * 3 + [2] * 14 + [4])
    ends = torch.tensor([0, 3, 17, 17, 18, 18], dtype=torch.int32)
    rows, gradient, weights = (torch.randn(shape).to(dtype) for shape in ((18, 16), (18, 24), (6, 24, 16)))
    expected = torch.einsum("ri,roi->ro", rows.double(), weights.double()[experts])
    assert error(kernels.grouped_linear.matmul(rows, weights.mT, ends), expected) < within
    total = torch.ones(6, 24, 16)
    kernels.grouped_linear.add_weight_gradient(gradient, rows, ends, total)
    outer = torch.einsum("ro,ri->roi", gradient.double(), rows.double())
    assert error(total, torch.ones_like(weights, dtype=torch.float64).index_add(0, experts, outer)) < within


def test_the_permutation_sorts_by_expert_and_back():
    permutation = Permutation.of(torch.tensor([[3, 0], [0, 1], [3, 1]]), experts=5)
    tokens = torch.tensor([0, 1, 1, 2, 0, 2])
    assert permutation.ends.tolist() == [2, 4, 4, 6, 6]
    assert_same(permutation.permute, lambda x: x[tokens], torch.randn(3, 4))
    assert_same(permutation.unpermute, lambda rows: rows[:3].mul(0).index_add(0, tokens, rows), torch.randn(6, 4))


def test_a_weight_is_copied_once_per_update_and_a_frozen_one_once():
    trained = torch.ones(1, requires_grad=True)
    frozen = torch.ones(1)
    copies = WeightCopies()
    made = []
    for _ in range(3):
        for name, weight in [("trained", trained), ("frozen", frozen)] * 4:
            copies.get(weight, lambda name=name: made.append(name))
        copies.invalidate()
    assert made == ["trained", "frozen", "trained", "trained"]
