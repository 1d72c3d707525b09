import math

import pytest
import torch

from framework.optim.norms import norm, statistics

CPU = torch.device("cpu")


def test_the_norm_of_an_embedding_sized_gradient_is_exact():
    """`torch.linalg.vector_norm` and `torch._foreach_norm` are both off by over 1e-3 here."""
    gradient = torch.randn(49152, 576, generator=torch.Generator().manual_seed(0)) * 1e-3
    assert norm([gradient], 2, CPU).item() == pytest.approx(gradient.double().norm().item(), rel=1e-7)


def test_high_powers_of_small_gradients_do_not_vanish():
    assert norm([torch.full((2, 8), 1e-6)], 16, CPU).item() == pytest.approx(1e-6 * 16 ** (1 / 16))


@pytest.mark.parametrize("norm_type", [1, 2, 3.5, math.inf])
def test_a_rank_without_gradients_or_weights_adds_nothing(norm_type):
    assert statistics([torch.ones(3, 3)], [torch.zeros(3, 3)], norm_type, CPU).tolist() == pytest.approx([0, 3, 9])
    assert statistics([], [], norm_type, CPU).tolist() == [0, 0, 0]
