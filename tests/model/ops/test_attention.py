import pytest
import torch

from framework.model.nn.kv_cache import KVCache
from framework.model.ops import attention, cached_attention
from framework.model.ops.attention import AttentionOptions, SampleBounds
from framework.model.ops.cached_attention import LayerCache
from tests.model.ops import oracles


@pytest.mark.parametrize(("lengths", "key_size", "value_size", "options"), oracles.ATTENTION_CASES)
def test_attention_is_causal_and_stays_within_each_sample(lengths, key_size, value_size, options):
    bounds = SampleBounds(lengths, torch.device("cpu"))
    tokens = sum(lengths)
    oracles.assert_same(
        lambda *parts: attention.reference(*parts, bounds, AttentionOptions(**options)),
        lambda *parts: oracles.attention(*parts, lengths, **options),
        *(torch.randn(tokens, 6, key_size), torch.randn(tokens, 2, key_size), torch.randn(tokens, 2, value_size)),
    )


@pytest.mark.parametrize(("lengths", "window"), [([5, 1, 37], None), ([300, 3], 40)])
def test_a_sink_takes_its_share_of_the_attention(lengths, window):
    oracles.assert_attends_with_sinks(attention.reference, lengths, window, torch.device("cpu"), torch.float32, 1e-5)


@pytest.mark.parametrize(
    ("attend", "device", "dtype", "within"),
    [
        (cached_attention.reference, "cpu", torch.float32, 1e-5),
        pytest.param(cached_attention.reference, "cuda", torch.bfloat16, 2**-6, marks=pytest.mark.cuda),
        pytest.param(cached_attention.fast, "cuda", torch.bfloat16, 2**-6, marks=pytest.mark.cuda),
    ],
)
@pytest.mark.parametrize(("value_size", "window", "has_sinks"), [(12, None, False), (6, 4, False), (12, 3, True)])
def test_with_a_cache_samples_come_and_go_and_attend_as_if_alone(
    attend, device, dtype, within, value_size, window, has_sinks
):
    shapes = (6, 12), (2, 12), (2, value_size)
    samples = [[torch.randn(12, *shape, device=device, dtype=dtype) for shape in shapes] for _ in range(5)]
    options = AttentionOptions(window=window, sinks=torch.randn(6, device=device) if has_sinks else None)
    alone = [oracles.attention(*(x.double() for x in parts), [12], None, window, options.sinks) for parts in samples]
    cache = KVCache(slots=3, capacity=12, device=torch.device(device))
    for new_tokens in {0: 9, 1: 1, 2: 5}, {0: 1, 1: 1, 2: 1}, {2: 1, 1: 1, 3: 2}, {4: 3, 3: 1, 2: 4}, {2: 1}:
        cache.begin_pass(list(new_tokens), list(new_tokens.values()))
        own = list(zip(new_tokens, cache.bounds.positions, strict=True))
        parts = [torch.cat([samples[number][part][new] for number, new in own]) for part in range(3)]
        output = attend(*parts, cache.state_of("a layer", LayerCache), cache.bounds, options)
        assert oracles.error(output, torch.cat([alone[number][new] for number, new in own])) < within
    for too_much in {2: 1}, dict.fromkeys(range(5, 9), 1):
        with pytest.raises(ValueError, match=r"3 .* 12"):
            cache.begin_pass(list(too_much), list(too_much.values()))


@pytest.mark.parametrize("window", [None, 4])
def test_in_generation_the_queries_are_the_last_tokens(window):
    query, key, value = torch.randn(3, 11, 2, 8, dtype=torch.float64)
    torch.testing.assert_close(
        attention.attend_sample(query[-3:], key, value, AttentionOptions(window=window)),
        oracles.attention(query, key, value, [11], window=window)[-3:],
    )


@pytest.mark.parametrize("window", [2, 100, 300])
def test_a_long_sample_is_attended_in_blocks_with_the_same_result(window):
    oracles.assert_same(
        lambda *parts: attention.attend_sample(*parts, AttentionOptions(window=window)),
        lambda *parts: oracles.attention(*parts, [600], window=window),
        *(torch.randn(600, 4, 12), torch.randn(600, 2, 12), torch.randn(600, 2, 8)),
    )


def test_dropout_in_blocks_has_one_mask_forwards_and_backwards():
    """With the identity for values, the output is the attention weights, and its gradient their column sums."""
    query, key = torch.randn(2, 600, 1, 8)
    value = torch.eye(600)[:, None].requires_grad_()
    weights = attention.attend_sample(query, key, value, AttentionOptions(dropout=0.25))
    whole = oracles.attention(query, key, value.detach(), [600])
    kept = weights != 0
    assert kept.sum() / (whole != 0).sum() == pytest.approx(0.75, abs=0.01)
    torch.testing.assert_close(weights.detach(), whole * kept / 0.75)
    weights.sum().backward()
    torch.testing.assert_close(value.grad[:, 0, 0], weights.detach().sum(dim=(0, 1)))


@pytest.mark.parametrize(("value_size", "options"), [(8, {}), (12, {"dropout": 0.1}), (12, {"window": 64})])
def test_what_is_kept_for_the_backward_pass_is_linear_in_the_sample(value_size, options):
    def saved_bytes(tokens):
        saved = {}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        parts = [torch.randn(tokens, 2, size, requires_grad=True) for size in (12, 12, value_size)]
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = attention.attend_sample(*parts, AttentionOptions(**options))
        return sum(saved.values()) + output.nbytes

    assert saved_bytes(2048) == 4 * saved_bytes(512)
