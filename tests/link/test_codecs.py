import functools
import math

import pytest
import torch

from framework import Codec
from framework.config.components import build
from framework.config.composition import compose, resolve
from framework.link.noise import Noise
from tests import oracle


@functools.cache
def codec(name):
    return build(Codec, resolve(compose([f"link/codec={name}"]))["link"]["codec"], "link.codec")


def round_trip(name, tensor):
    return codec(name).decode(codec(name).encode(tensor), torch.empty_like(tensor, device="meta"))


@pytest.mark.parametrize(
    ("name", "fewer", "error"), [("none", 1, 0), ("bf16", 2, 2**-8), ("int8", 3.5, 0.01), ("int4", 6.5, 0.11)]
)
def test_size_and_error(name, fewer, error):
    torch.manual_seed(0)
    tensor = torch.randn(100, 576) * torch.logspace(-12, 4, 100)[:, None]  # from gradients to activations
    assert tensor.nbytes / sum(part.nbytes for part in codec(name).encode(tensor).values()) >= fewer
    assert ((round_trip(name, tensor) - tensor).norm(dim=1) <= error * tensor.norm(dim=1)).all()
    for odd in torch.randn(1, 5), torch.randn(7, 36).bfloat16(), torch.zeros(3, 64):
        assert round_trip(name, odd).dtype == odd.dtype
        assert (round_trip(name, odd) - odd).norm() <= 1.5 * error * odd.norm()


def test_an_outlier_costs_the_other_channels_less_than_without_the_rotation():
    tensor = torch.randn(200, 64, generator=torch.Generator().manual_seed(0))
    tensor[:, 7] = 300
    step = 300 / 127
    assert (round_trip("int8", tensor) - tensor).norm() < 0.3 * ((tensor / step).round() * step - tensor).norm()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", ["none", "bf16", "int8", "int4"])
def test_what_is_not_finite_stays_so(name, value):
    tensor = torch.randn(4, 64)
    tensor[2, 9] = value
    assert round_trip(name, tensor).isfinite().all(dim=1).tolist() == [True, True, False, True]


def test_a_run_over_int4_sends_less_and_learns_alike(train, models, uneven):
    common = [*oracle.overrides(models["tied"], uneven), "parallelism=ldt", "parallelism.pp=3"]
    plain, packed = (train(*common, f"link/codec={name}").metrics() for name in ("none", "int4"))
    assert packed[1]["link/bytes"] < plain[1]["link/bytes"] / 5  # Frames this small are a fifth headers.
    assert packed[-1]["val/loss"] == pytest.approx(plain[-1]["val/loss"], rel=0.02)
    assert packed[-1]["val/loss"] != pytest.approx(plain[-1]["val/loss"], rel=1e-5)


def test_noise_has_the_size_asked_for_and_cannot_be_drawn_without_the_key():
    tensor = torch.randn(3, 4096) * torch.tensor([[1e-6], [1.0], [1e4]])
    added = Noise(0.5, "key").add_to(tensor) - tensor
    torch.testing.assert_close(added.norm(dim=1) / tensor.norm(dim=1), torch.full((3,), 0.5), rtol=0.05, atol=0)
    assert torch.equal(Noise(0.5, "key").add_to(tensor) - tensor, added)
    for other in Noise(0.5, "other").add_to(tensor) - tensor, Noise(0.5, "key").add_to(2 * tensor) - 2 * tensor:
        assert torch.cosine_similarity(added, other).abs().max() < 0.06


def test_a_noisy_run_differs_and_can_be_repeated(train):
    plain, noisy, again = (train("parallelism=ldt", f"link.noise={level}").metrics()[-1] for level in (0, 1, 1))
    assert again["train/loss"] == noisy["train/loss"] != pytest.approx(plain["train/loss"], rel=1e-4)
