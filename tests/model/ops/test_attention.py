import pytest
import torch

from framework.model.ops import attention
from framework.model.ops.attention import AttentionOptions, SampleBounds
from tests.model.ops import oracles


@pytest.fixture
def flash_on_a_cpu():
    """Gives torch's flash operator a CPU kernel that does as its documentation says, to test how it is called."""

    def forward(query, key, value, offsets, key_offsets, longest, longest_key, dropout, causal, debug, **options):
        lengths, left = offsets.diff().tolist(), options.get("window_size_left")
        assert offsets.dtype == torch.int32 and torch.equal(offsets, key_offsets) and causal and not dropout
        assert longest == longest_key == max(lengths) and not options.get("window_size_right")
        assert query.shape[-1] == key.shape[-1] == value.shape[-1] and query.shape[-1] % 8 == 0
        window = None if left is None else left + 1  # It counts the tokens before a query's own.
        return oracles.attention(query, key, value, lengths, options["scale"], window), *[torch.empty(0)] * 4

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "AutogradCPU")
        yield


@pytest.mark.parametrize("attend", [attention.reference, attention.fast])
@pytest.mark.parametrize(("lengths", "key_size", "value_size", "options"), oracles.ATTENTION_CASES)
def test_attention_is_causal_and_stays_within_each_sample(
    flash_on_a_cpu, attend, lengths, key_size, value_size, options
):
    bounds, tokens = SampleBounds(lengths, torch.device("cpu")), sum(lengths)
    oracles.assert_same(
        lambda *parts: attend(*parts, bounds, AttentionOptions(**options)),
        lambda *parts: oracles.attention(*parts, lengths, **options),
        *(torch.randn(tokens, 6, key_size), torch.randn(tokens, 2, key_size), torch.randn(tokens, 2, value_size)),
    )


@pytest.mark.parametrize("window", [None, 4])
def test_in_generation_the_queries_are_the_last_tokens(window):
    query, key, value = torch.randn(3, 11, 2, 8, dtype=torch.float64)
    torch.testing.assert_close(
        attention.attend_sample(query[-3:], key, value, AttentionOptions(window=window)),
        oracles.attention(query, key, value, [11], window=window)[-3:],
    )
