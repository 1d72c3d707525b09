"""Replaces all kinds of identifier in a text or a conversation, and restores them."""

import functools
import hashlib
import hmac
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

from framework.data.formats.conversations import Conversation
from framework.data.formats.messages import Arguments, Message
from framework.data.rendering.pseudonyms.formats import FORMATS, Format
from framework.data.rendering.pseudonyms.names import Names
from framework.data.rendering.pseudonyms.patterns import Pattern

NAME = "name"
_CLAIMED = "\0"
"""Hides from later rules the characters that an earlier one has replaced."""
_ESCAPED_SPACE = re.compile(r"\\[nrt]")
"""An escape in JSON text, such as a tool's result. Its letter is not part of the word that follows."""
_STRUCTURE = "role", "type"

Example = TypeVar("Example", bound=Conversation | str)


class Replacement(NamedTuple):
    """One identifier in a text, with its stand-in."""

    kind: str
    original: str
    stand_in: str


class Pseudonymizer:
    """Maps identifiers to stand-ins and back. A stand-in depends on the key and the identifier, and on no state.

    The methods add what they replace to `found`, if that is given.
    """

    def __init__(
        self, secret: bytes, kinds: Collection[str], patterns: Sequence[Pattern] = (), names: Sequence[str] = ()
    ) -> None:
        self._key = hashlib.sha256(secret).digest()
        self._rules: list[Format | Pattern] = [*(form for form in FORMATS if form.kind in kinds), *patterns]
        self.names = Names(self._key, names) if names else None
        self.kinds = [rule.kind for rule in self._rules]
        if names:
            self.kinds.append(NAME)
        rules = [self.kinds, [pattern.regex.pattern for pattern in patterns], sorted(set(names))]
        self.fingerprints = {
            name: hmac.new(self._key, json.dumps(value).encode(), "sha256").hexdigest()[:32]
            for name, value in (("key", None), ("rules", rules))
        }
        """They tell whether the key or the rules have changed, and reveal neither."""

    def replace(self, text: str, found: list[Replacement] | None = None) -> str:
        return self._substitute(text, [] if found is None else found, backwards=False)

    def restore(self, text: str, found: list[Replacement] | None = None) -> str:
        """Undoes `replace`. Anything that has the form of an identifier is taken for a stand-in."""
        return self._substitute(text, [] if found is None else found, backwards=True)

    def replace_in(self, example: Example, found: list[Replacement]) -> Example:
        """Replaces the identifiers in plain text, or in a conversation's messages, tool calls and tools."""
        if isinstance(example, str):
            return cast(Example, self.replace(example, found))
        messages = [self._in_message(message, found) for message in example.messages]
        return replace(example, messages=messages, tools=self._in_value(example.tools, found))

    def _in_message(self, message: Message, found: list[Replacement]) -> Message:
        if "reasoning_content" not in message:
            return self._in_value(message, found)
        treated = self._in_value(message | {"thinking": None}, found)  # It is the same text, and counts once.
        return treated | {"thinking": treated["reasoning_content"]}

    def _in_value(self, value: Any, found: list[Replacement], is_data: bool = False) -> Any:
        """Replaces at any depth. In a call's arguments (`is_data`), keys and whole numbers may be identifiers too."""
        if isinstance(value, str):
            return self.replace(value, found)
        if isinstance(value, list):
            return [self._in_value(item, found, is_data) for item in value]
        if type(value) is int and is_data:
            digits = self.replace(str(value), found)
            return int(digits) if str(int(digits)) == digits else digits
        if not isinstance(value, dict):
            return value
        treated = {}
        for key, item in value.items():
            if is_data:
                treated[self._in_value(key, found, True)] = self._in_value(item, found, True)
            else:
                is_structure = key in _STRUCTURE and isinstance(item, str)
                treated[key] = item if is_structure else self._in_value(item, found, key == "arguments")
        if not isinstance(value, Arguments):
            return treated
        return value if treated == value else Arguments(treated, json.dumps(treated, ensure_ascii=False))

    def _substitute(self, text: str, found: list[Replacement], backwards: bool) -> str:
        unclaimed = _ESCAPED_SPACE.sub(_CLAIMED * 2, text)
        edits = []

        def note(kind: str, old: str, new: str) -> None:
            found.append(Replacement(kind, *((new, old) if backwards else (old, new))))

        def claim(rule: Format | Pattern, match: re.Match[str]) -> str:
            if (new := rule.substitute(self._key, match, backwards)) is None:
                return match[0]
            note(rule.kind, match[0], new)
            for piece in re.finditer(f"[^{_CLAIMED}]+", new):  # A pattern may reach around what is claimed.
                edits.append((match.start() + piece.start(), match.start() + piece.end(), piece[0]))
            return _CLAIMED * len(new)

        for rule in self._rules:
            unclaimed = rule.regex.sub(functools.partial(claim, rule), unclaimed)
        for start, end, new in self.names.edits(unclaimed, backwards) if self.names else ():
            note(NAME, text[start:end], new)
            edits.append((start, end, new))
        pieces: list[str] = []
        position = 0
        for start, end, new in sorted(edits):
            pieces += text[position:start], new
            position = end
        return "".join(pieces) + text[position:]
