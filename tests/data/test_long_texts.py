import random

import pytest
from transformers import AutoTokenizer

from framework.data.rendering import long_texts
from framework.data.rendering.markers import Markers
from framework.model.hf.tokenizer import byte_tokenizer
from tests.data.test_masks import subword_tokenizer

PIECES = ["yes", " ", "  ", "\n", "é", "😀", "assistant", "<|im_end|>"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(long_texts, "CHUNK_CHARACTERS", 3000)
    monkeypatch.setattr(long_texts, "OVERLAP_CHARACTERS", 800)


@pytest.mark.parametrize("kind", ["bytes", "subwords", "smollm2"])
def test_chunks_give_the_tokens_of_the_whole_text(kind, request):
    if kind == "smollm2":
        tokenizer = AutoTokenizer.from_pretrained(request.getfixturevalue("smollm2").path)
    else:
        tokenizer = byte_tokenizer() if kind == "bytes" else subword_tokenizer()
    markers, generator = Markers(tokenizer, ""), random.Random(0)
    pieces = PIECES + (["yes" * 99] if kind == "subwords" else ["1234567" * 9, "=" * 300])  # It has no other letters.
    texts = ["".join(generator.choices(pieces, k=count)) for count in (3, 1500, 40, 40, 700)] + ["y" * 10_001]
    for text, parts in zip(texts, long_texts.encode_all(markers, map(markers.unescape, texts)), strict=True):
        expected = tokenizer(text, add_special_tokens=False)["input_ids"]
        assert [token for part in parts for token in part.ids] == expected


def test_little_more_of_a_conversation_is_tokenized_than_fits(load, monkeypatch):
    sizes, encode = [], Markers.encode
    monkeypatch.setattr(Markers, "encode", lambda self, texts: sizes.extend(map(len, texts)) or encode(self, texts))
    (shown,) = load([{"q": "Q", "a": "A" * 300_000}], max_length=100)
    assert shown.endswith(f"assistant\n⟦{'A' * 80}⟧")
    assert sum(sizes) <= 2 * 3000
