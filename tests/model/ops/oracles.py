"""Independent float64 implementations of the operations, and the comparison with them."""

import torch

from framework.model.ops.kernels import FAST, REFERENCE

BOTH = {"reference": REFERENCE, "fast": FAST}


def error(result, expected):
    return float((result.double() - expected.double()).norm() / expected.double().norm())


def assert_same(ours, oracle, *inputs, within=1e-5):
    """Asserts that the result and each input's gradient match those of the oracle, which runs in float64."""
    leaves, exact = [x.detach().requires_grad_() for x in inputs], [x.double().requires_grad_() for x in inputs]
    result, expected = ours(*leaves), oracle(*exact)
    assert result.shape == expected.shape
    gradient = torch.randn_like(result)
    got = [result.detach(), *torch.autograd.grad(result, leaves, gradient)]
    wanted = [expected.detach(), *torch.autograd.grad(expected, exact, gradient.double())]
    assert all(error(*pair) < within for pair in zip(got, wanted, strict=True)), list(map(error, got, wanted))


def attention(query, key, value, lengths, scale=None, window=None):
    """Computes attention with one masked matrix of scores for the whole pack."""
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
    sample = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    behind = torch.arange(len(query))[:, None] - torch.arange(len(query))
    sees = (sample[:, None] == sample) & (behind >= 0) & (behind < (window or len(query)))
    scores = torch.einsum("qhc,khc->hqk", query, key) * (scale or query.shape[-1] ** -0.5)
    return torch.einsum("hqk,khc->qhc", scores.masked_fill(~sees.to(query.device), -torch.inf).softmax(-1), value)


ATTENTION_CASES = [  # the lengths, the head sizes of keys and of values, and the options
    ([5, 1, 37, 12], 16, 16, {}),
    ([30, 3], 16, 16, {"window": 7, "scale": 0.4}),
    ([9, 20], 12, 6, {}),
    ([4], 8, 8, {"window": 1000}),
]
