"""Keeps the chat template's special tokens (turn markers) apart from the same characters typed inside a sample.

A tokenizer turns `<|im_end|>` into the marker's id wherever it stands. So we use a copy of the tokenizer
that knows each marker only under an alias, and write the aliases for those markers alone that the template
put there. Aliases are made of Unicode noncharacters, which are reserved for such internal use.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from framework.data.records import BadRecord
from framework.model.hf.tokenizer import Tokenizer

_ALIAS, _BREAK, PLACEHOLDER = "\ufdd0", "\ufdd1", "\ufdd2"
_FORBIDDEN = re.compile("[\ufdd0-\ufdd2\ud800-\udfff]")
_CONTENT_TOKEN = re.compile(r"</?(think|thinking|reasoning|answer|tools|tool_call|tool_response)>")


class Markers:
    """A tokenizer for which only the template can write turn markers: special tokens, and added ones in `rendered`."""

    def __init__(self, tokenizer: Tokenizer, rendered: str) -> None:
        import tokenizers

        config = json.loads(tokenizer.backend_tokenizer.to_str())
        self._aliases: dict[str, str] = {}
        for token in config["added_tokens"]:
            name = token["content"]
            if (token["special"] or (name.strip() and name in rendered)) and not _CONTENT_TOKEN.fullmatch(name):
                token["content"] = self._aliases[name] = f"{_ALIAS}{token['id']}{_ALIAS}"
        config |= {"post_processor": None, "padding": None, "truncation": None}
        self._tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(config))

        # The copy numbers its added tokens afresh.
        ids: dict[Any, int] = {
            self._tokenizer.token_to_id(token["content"]): token["id"] for token in config["added_tokens"]
        }
        self._true_ids = np.arange(max(len(tokenizer), *ids, 0) + 1, dtype=np.int32)
        self._true_ids[list(ids)] = list(ids.values())
        self.ids = frozenset(int(alias.strip(_ALIAS)) for alias in self._aliases.values())

        names = "|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))) or "(?!)"
        self._marker, self._marker_start = re.compile(names), re.compile(f"(?=(?:{names}))(.)", re.DOTALL)

    def escape(self, value: Any) -> Any:
        """Breaks up the markers typed in a sample's text, or in any nesting of it, until `unescape` rejoins them."""
        if isinstance(value, str):
            if found := _FORBIDDEN.search(value):
                raise BadRecord(f"holds U+{ord(found[0]):04X}, which is not a character. Its text is damaged")
            return self._marker_start.sub(rf"\1{_BREAK}", value) if self._marker.search(value) else value
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def unescape(self, rendered: str) -> str:
        """Prepares rendered text for `encode`: the template's markers become aliases, and escaped text is restored."""
        return self._marker.sub(lambda match: self._aliases[match[0]], rendered).replace(_BREAK, "")

    def encode(self, texts: Sequence[str]) -> list[tuple[np.ndarray, list[tuple[int, int]]]]:
        """Returns each text's token ids, and the character offsets of each token."""
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        return [(self._true_ids[encoding.ids], encoding.offsets) for encoding in encodings]
