"""Keeps the chat template's special tokens (turn markers) apart from the same characters typed inside a sample.

A tokenizer turns `<|im_end|>` into the marker's id wherever it stands. So we use a copy of the tokenizer
that knows each marker only under an alias, and write the aliases for those markers alone that the template
put there. Aliases are made of Unicode noncharacters, which are reserved for such internal use.
"""

import bisect
import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from framework.data.sources.records import BadRecord
from framework.model.hf.tokenizer import Tokenizer

_ALIAS = "\ufdd0"
_BREAK = "\ufdd1"
PLACEHOLDER = "\ufdd2"
MARKER = rf"{_ALIAS}\d+{_ALIAS}"
"""The pattern of an alias."""
_FORBIDDEN = re.compile("[\ufdd0-\ufdd2\ud800-\udfff]")
_USUAL_KEYS = "role", "content"
_CONTENT_TOKEN = re.compile(r"</?(think|thinking|reasoning|answer|tools|tool_call|tool_response)>")


class Encoding(NamedTuple):
    """A text's token ids, and where in the text each token is."""

    ids: np.ndarray
    offsets: Callable[[int], tuple[int, int]]
    """Returns the characters of the token at an index. A mask needs few of them, so they are not listed."""

    def token_at(self, position: int) -> int:
        """Returns the index of the first token that starts at or after a character."""
        return bisect.bisect_left(range(len(self.ids)), (position, 0), key=self.offsets)

    def tokens_in(self, start: int, end: int) -> slice:
        """Returns the tokens that overlap a range of characters."""
        first = self.token_at(start)
        while first and self.offsets(first - 1)[1] > start:
            first -= 1
        return slice(first, self.token_at(end))

    def part(self, start: int, stop: int | None = None) -> "Encoding":
        return Encoding(self.ids[start:stop], lambda index: self.offsets(start + index))


class Markers:
    """A tokenizer for which only the template can write turn markers: special tokens, and added ones in `rendered`."""

    def __init__(self, tokenizer: Tokenizer, rendered: str) -> None:
        config = json.loads(tokenizer.backend_tokenizer.to_str())
        self._aliases: dict[str, str] = {}
        markers = []
        for token in config["added_tokens"]:
            name = token["content"]
            if (token["special"] or (name.strip() and name in rendered)) and not _CONTENT_TOKEN.fullmatch(name):
                token["content"] = self._aliases[name] = f"{_ALIAS}{token['id']}{_ALIAS}"
                markers.append(token)
        self._ids = np.array([token["id"] for token in markers])
        self._backend = _Backend(config, len(tokenizer))
        self._literal_backend = None
        # A token that is matched after normalization, or as a whole word, goes unseen where it touches other text.
        if any((token["normalized"] and config["normalizer"]) or token["single_word"] for token in markers):
            for token in markers:
                token |= {"normalized": False, "single_word": False}
            self._literal_backend = _Backend(config, len(tokenizer))

        names = "|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))) or "(?!)"
        self._marker = re.compile(names)
        self._marker_start = re.compile(f"(?=(?:{names}))(.)", re.DOTALL)

    def escape(self, value: Any, typed: set[str] | None) -> Any:
        """Breaks up the markers typed in a sample's text, or in any nesting of it, until `unescape` rejoins them.

        They are added to `typed`. If that is `None` they are left whole, and so become tokens like the template's.
        """
        if isinstance(value, str):
            if found := _FORBIDDEN.search(value):
                raise BadRecord(f"holds U+{ord(found[0]):04X}, which is not a character. Its text is damaged")
            found = self._marker.search(value)
            if typed is None or not found:
                return value
            typed.add(found[0])
            return self._marker_start.sub(rf"\1{_BREAK}", value)
        if isinstance(value, dict):
            return {
                key if key in _USUAL_KEYS else self.escape(key, typed): self.escape(item, typed)
                for key, item in value.items()
            }
        return [self.escape(item, typed) for item in value] if isinstance(value, list) else value

    def unescape(self, rendered: str) -> str:
        """Prepares rendered text for `encode`: the template's markers become aliases, and escaped text is restored."""
        return self._marker.sub(lambda match: self._aliases[match[0]], rendered).replace(_BREAK, "")

    def encode(self, texts: Sequence[str]) -> list[Encoding]:
        encodings = self._backend.encode(texts)
        if self._literal_backend:
            for number, text in enumerate(texts):
                if np.isin(encodings[number].ids, self._ids).sum() < text.count(_ALIAS) // 2:
                    (encodings[number],) = self._literal_backend.encode([text])
        return encodings


class _Backend:
    """A `tokenizers` tokenizer that adds nothing to a text, and whose added tokens have the ids in its config."""

    def __init__(self, config: dict[str, Any], size: int) -> None:
        import tokenizers

        bare = config | {"post_processor": None, "padding": None, "truncation": None}
        self._tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(bare))
        # Loading numbers the added tokens afresh.
        ids: dict[Any, int] = {
            self._tokenizer.token_to_id(token["content"]): token["id"] for token in config["added_tokens"]
        }
        self._true_ids = np.arange(max(size, *ids, 0) + 1, dtype=np.int32)
        self._true_ids[list(ids)] = list(ids.values())

    def encode(self, texts: Sequence[str]) -> list[Encoding]:
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        return [Encoding(self._true_ids[encoding.ids], encoding.token_to_chars) for encoding in encodings]


def final_marker(text: str) -> int | None:
    """Returns the token id of the marker with which a text ends, if it does."""
    return int(text[text.rindex(_ALIAS, 0, -1) + 1 : -1]) if text.endswith(_ALIAS) else None


def common_prefix(text: str, other: str) -> int:
    """Returns the length of the start that two texts share, short of any marker or `<tag>` in which they differ."""
    shared = os.path.commonprefix([text, other])  # noqa: RUF071
    if shared.count(_ALIAS) % 2:
        return shared.rindex(_ALIAS)
    return len(re.sub(r"</?\w*\Z", "", shared))
