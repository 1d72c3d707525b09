"""The statistics of the gradients, and the optimizer's step."""

import math

import pytest
import torch

from tests.model.ops.oracles import BOTH

CPU = torch.device("cpu")
pytestmark = pytest.mark.parametrize("kernels", BOTH.values(), ids=BOTH)


def test_the_norm_and_the_zeros_of_an_embedding_sized_gradient_are_exact(kernels):
    """In fp32, `torch.linalg.vector_norm` is off by over 1e-3 here, and a count cannot be odd."""
    gradient = torch.randn(49152, 576, generator=torch.Generator().manual_seed(0)) * 1e-3
    gradient[gradient == 0] = 1e-3
    gradient[7, :3] = 0
    norm, _, zeros = kernels.statistics([], [gradient], 2, CPU).tolist()
    assert (norm, zeros) == (pytest.approx(gradient.double().norm().item(), rel=1e-7), 3)


def test_high_powers_of_small_gradients_do_not_vanish(kernels):
    assert kernels.statistics.norm([torch.full((2, 8), 1e-6)], 16, CPU).item() == pytest.approx(1e-6 * 16 ** (1 / 16))


@pytest.mark.parametrize("norm_type", [1, 2, 3.5, math.inf])
def test_norms_are_those_of_one_vector_and_a_rank_without_tensors_adds_nothing(kernels, norm_type):
    gradients = [torch.tensor([[3.0, 0.0], [-4.0, 0.0]]), torch.zeros(0, 2), torch.tensor([0.0, 12.0])]
    expected = torch.tensor([3.0, 4.0, 12.0]).norm(norm_type).item()
    assert kernels.statistics([torch.ones(3, 3)], gradients, norm_type, CPU).tolist() == pytest.approx([expected, 3, 3])
    assert kernels.statistics([], [], norm_type, CPU).tolist() == [0, 0, 0]


@pytest.mark.parametrize("options", [{"fused": True}, {"fused": True, "amsgrad": True}, {"foreach": False}])
def test_a_step_equals_one_on_divided_gradients(kernels, options):
    ours = torch.ones(5, 3, requires_grad=True)
    theirs = torch.ones(5, 3, requires_grad=True)
    optimizer = torch.optim.AdamW([ours], 0.1, **options)
    plain = torch.optim.AdamW([theirs], 0.1, foreach=False)
    plain.param_groups[0]["amsgrad"] = "amsgrad" in options
    for divisor in 7.0, 1.0, 0.25, math.inf:
        ours.grad = torch.randn(5, 3)
        theirs.grad = ours.grad / divisor
        kernels.optimizer_step(optimizer, divisor)
        plain.step()
    torch.testing.assert_close(ours, theirs)
