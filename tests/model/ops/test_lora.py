"""Stacked adapters against separate ones in float64."""

import pytest
import torch

from framework.model.ops.kernels import FAST
from framework.model.ops.lora import LoraCall, Projection, StackedAdapters
from tests.model.ops.oracles import error


@pytest.mark.parametrize(
    ("ranks", "scales", "rows"),
    [
        ([3], [2.0], [range(12)]),
        ([2, 2], [0.5, 0.5], [range(6), range(6, 12)]),
        ([3, 0, 5], [2.0, 0.7], [[0, 1, 2, 3, 6, 7, 8, 9], [4, 10], [5, 11]]),  # q, k and v in two groups
    ],
)
@pytest.mark.parametrize("drops", [False, True])
def test_two_microbatches_give_the_outputs_and_gradients_of_separate_adapters(ranks, scales, rows, drops):
    adapted = [(rank, list(own)) for rank, own in zip(ranks, rows, strict=True) if rank]
    a = [torch.randn(rank, 7, requires_grad=True) for rank, _ in adapted]
    b = [torch.randn(len(own), rank, requires_grad=True) for rank, own in adapted]
    exact_a, exact_b = ([matrix.detach().double().requires_grad_() for matrix in each] for each in (a, b))
    projections = tuple(Projection(len(own), rank) for rank, own in zip(ranks, rows, strict=True))
    stacked = StackedAdapters(a, b, scales, projections, 2 if len(rows) == 3 else 1, torch.float32).refreshed()
    mask = 2 * torch.rand(5, 7).round()
    call = LoraCall(stacked, FAST.linear, (lambda x: x * mask) if drops else (lambda x: x))

    for _ in range(2):
        inputs = torch.randn(5, 7)
        gradient = torch.randn(5, 12)
        outputs = torch.ones(5, 12)
        input_gradient = torch.ones(5, 7)
        call.backward(gradient, inputs, call.forward(inputs, outputs), input_gradient)
        exact = inputs.double().requires_grad_()
        expected = torch.ones(5, 12, dtype=torch.float64)
        for (_, own), down, up, scale in zip(adapted, exact_a, exact_b, scales, strict=True):
            expected[:, own] += scale * call.dropout(exact) @ down.T @ up.T
        expected.backward(gradient.double())
        assert error(outputs, expected.detach()) < 1e-6 and error(input_gradient, 1 + exact.grad) < 1e-6
    assert all(error(ours.grad, exact.grad) < 1e-6 for ours, exact in zip(a + b, exact_a + exact_b, strict=True))
