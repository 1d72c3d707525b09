"""Independent float64 implementations of the operations, and the comparison with them."""

import torch

from framework.model.ops.attention import AttentionOptions, SampleBounds
from framework.model.ops.kernels import FAST, REFERENCE

BOTH = {"reference": REFERENCE, "fast": FAST}


def error(result, expected):
    return float((result.double() - expected.double()).norm() / expected.double().norm())


def assert_same(ours, oracle, *inputs, within=1e-5):
    """Asserts that the result and each input's gradient match those of the oracle, which runs in float64."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    exact = [x.double().requires_grad_() for x in inputs]
    result = ours(*leaves)
    expected = oracle(*exact)
    assert result.shape == expected.shape
    gradient = torch.randn_like(result)
    got = [result.detach(), *torch.autograd.grad(result, leaves, gradient)]
    wanted = [expected.detach(), *torch.autograd.grad(expected, exact, gradient.double())]
    assert all(error(*pair) < within for pair in zip(got, wanted, strict=True)), list(map(error, got, wanted))


def ungrouped(part, query):
    return part.repeat_interleave(query.shape[1] // part.shape[1], dim=1)


def attention_scores(query, key, lengths, scale=None, window=None):
    """One masked matrix of scores for each head, for the whole pack."""
    sample = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    behind = torch.arange(len(query))[:, None] - torch.arange(len(query))
    sees = (sample[:, None] == sample) & (behind >= 0) & (behind < (window or len(query)))
    scores = torch.einsum("qhc,khc->hqk", query, ungrouped(key, query)) * (scale or query.shape[-1] ** -0.5)
    return scores.masked_fill(~sees.to(query.device), -torch.inf)


def attention(query, key, value, lengths, scale=None, window=None, sinks=None):
    scores = attention_scores(query, key, lengths, scale, window)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], dim=-1)
    return torch.einsum("hqk,khc->qhc", scores.softmax(-1)[..., : len(key)], ungrouped(value, query))


def assert_attends_with_sinks(attend, lengths, window, device, dtype, within):
    bounds = SampleBounds(lengths, device)
    tokens = sum(lengths)
    assert_same(
        lambda *parts: attend(*parts[:3], bounds, AttentionOptions(window=window, sinks=parts[3])),
        lambda *parts: attention(*parts[:3], lengths, window=window, sinks=parts[3]),
        *(torch.randn(tokens, heads, 16, device=device, dtype=dtype) for heads in (6, 2, 2)),
        torch.randn(6, device=device) * 2,
        within=within,
    )


ATTENTION_CASES = [  # the lengths, the head sizes of keys and of values, and the options
    ([5, 1, 37, 12], 16, 16, {}),
    ([30, 3], 16, 16, {"window": 7, "scale": 0.4}),
    ([9, 20], 12, 6, {}),
    ([4], 8, 8, {"window": 1000}),
]
