"""Reads JSON lines, a JSON array or a single object, in bounded memory."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from framework.data.layouts import is_known_column
from framework.data.records import MAX_NESTING, MAX_RECORD_CHARACTERS, BadRecord, Record, TypedFloat
from framework.errors import UserError

_BLANK = re.compile(r"[\s\ufeff\x1a]*")  # with the marks that joined files and old editors leave behind
_TOO_LARGE = f"is over the limit of {MAX_RECORD_CHARACTERS:,} characters for one record"
_TOO_DEEP = f"is nested more than {MAX_NESTING} levels deep"


def read_json(text: IO[str], name: str) -> Iterator[Record]:
    scanner = _Scanner(text)
    try:
        for line, value in scanner.values():
            where = f"{name}, line {line}"
            if not isinstance(value, dict):
                raise UserError(f"{where} holds {json.dumps(value)[:40]}, but a record must be a JSON object.")
            if (inner := _wrapped_records(value)) is None:
                yield Record(where, value)
            else:
                yield from (Record(f"{where}, record {n}", fields) for n, fields in enumerate(inner, start=1))
    except BadRecord as error:
        raise UserError(f"{name}, line {scanner.line} {error}.") from None


def parse_json(text: str) -> Any:
    """For JSON that a record holds as a string."""
    try:
        return _within_limits(_DECODER.decode(text), text)
    except RecursionError:
        raise BadRecord(_TOO_DEEP) from None


def _wrapped_records(value: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The records of a file such as {"version": 1, "data": [...]}."""
    if any(map(is_known_column, value)):
        return None
    lists = [v for v in value.values() if isinstance(v, list) and v and all(isinstance(x, dict) for x in v)]
    return lists[0] if len(lists) == 1 and any(map(is_known_column, lists[0][0])) else None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise BadRecord(
            f"has the key {next(k for k, kept in zip(keys, [*fields, None], strict=False) if k != kept)!r} twice"
        )
    return fields


_DECODER = json.JSONDecoder(parse_float=TypedFloat, object_pairs_hook=_without_repeats)


def _within_limits(value: Any, text: str) -> Any:
    if len(text) > MAX_RECORD_CHARACTERS:
        raise BadRecord(_TOO_LARGE)
    if text.count("[") + text.count("{") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            nested = (item.values() if isinstance(item, dict) else item for item in level)
            level = [child for children in nested for child in children if isinstance(child, dict | list)]
        if level:
            raise BadRecord(_TOO_DEEP)
    return value


class _Scanner:
    """Keeps at least one whole record's worth of text ahead of its position."""

    def __init__(self, text: IO[str]) -> None:
        self._text, self._buffer, self._position, self._exhausted = text, "", 0, False
        self.line = 1

    def values(self) -> Iterator[tuple[int, Any]]:
        """Each top-level value with its line; an array stands for its elements."""
        while self._peek():
            if not self._take("["):
                yield self.line, self._value()
                self._take(",")
                continue
            while not self._take("]"):
                yield self.line, self._value()
                if not self._take(",") and self._peek() != "]":
                    raise BadRecord("lacks a comma or the closing ]" if self._peek() else "ends without the closing ]")

    def _value(self) -> Any:
        try:
            value, end = _DECODER.raw_decode(self._buffer, self._position)
        except RecursionError:
            raise BadRecord(_TOO_DEEP) from None
        except json.JSONDecodeError as error:
            ran_out = error.msg.startswith("Unterminated") or error.pos - self._position > MAX_RECORD_CHARACTERS
            if ran_out and not self._exhausted:
                raise BadRecord(_TOO_LARGE) from None
            line = self.line + self._buffer.count("\n", self._position, error.pos)
            problem = error.msg.removesuffix(" at").removesuffix(" starting")
            raise BadRecord(f"is not valid JSON: {problem} at line {line}, column {error.colno}") from None
        except ValueError as error:  # an integer of thousands of digits
            raise BadRecord(f"cannot be read: {error}") from None
        _within_limits(value, self._buffer[self._position : end])
        self._advance(end)
        return value

    def _take(self, character: str) -> bool:
        if found := self._peek() == character:
            self._position += 1
        return found

    def _peek(self) -> str:
        """The next character that is not blank, or nothing at the end of the file."""
        while True:
            blank = _BLANK.match(self._buffer, self._position)
            assert blank is not None
            self._advance(blank.end())
            if self._exhausted or len(self._buffer) - self._position > MAX_RECORD_CHARACTERS + 16:
                return self._buffer[self._position : self._position + 1]
            more = self._text.read(MAX_RECORD_CHARACTERS // 2)
            self._buffer, self._position, self._exhausted = self._buffer[self._position :] + more, 0, not more

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position
