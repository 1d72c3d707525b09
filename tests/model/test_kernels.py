import pytest
import torch
import torch.nn.functional as F

from framework.model import kernels


def assert_same(ours, theirs, *inputs):
    inputs = [tensor.double().requires_grad_() for tensor in inputs]
    results = ours(*inputs), theirs(*inputs)
    torch.testing.assert_close(*results)
    gradient = torch.randn_like(results[0])
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs, gradient) for result in results))


@pytest.mark.parametrize("shape", [(7, 1, 12), (5, 3, 12), (0, 12)])
def test_rms_norm_of_a_tensor_that_is_not_contiguous(shape):
    assert_same(
        lambda x, gain: kernels.RMSNorm.apply(x[..., :8].transpose(0, -2), gain, 0.1),
        lambda x, gain: F.rms_norm(x[..., :8].transpose(0, -2), (8,), gain, 0.1),
        torch.randn(shape),
        torch.randn(8),
    )


def test_swiglu():
    assert_same(kernels.SwiGLU.apply, lambda x: F.silu(x[..., :5]) * x[..., 5:], torch.randn(7, 1, 10))


def test_rotation_is_a_complex_product_and_leaves_the_other_channels_alone():
    angles = torch.randn(7, 1, 2, dtype=torch.float64)
    cos = F.pad(angles.cos().repeat_interleave(2, dim=-1), (0, 2), value=1)

    def by_complex_numbers(x):
        turned = torch.view_as_complex(x[..., :4].unflatten(-1, (2, 2))) * torch.exp(1j * angles)
        return torch.cat([torch.view_as_real(turned).flatten(-2), x[..., 4:]], dim=-1)

    pairs = slice(0, 4, 2), slice(1, 4, 2)
    assert_same(lambda x: kernels.Rotate.apply(x, cos, angles.sin(), pairs), by_complex_numbers, torch.randn(7, 3, 6))
