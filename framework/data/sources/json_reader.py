"""Reads JSON lines, a JSON array or a single object, in bounded memory."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from framework.data.sources.columns import normalized, role_of
from framework.data.sources.records import MAX_NESTING, MAX_RECORD_CHARACTERS, BadRecord, FloatWithText, Record
from framework.errors import UserError

_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff\x1a]+")  # with the marks that joined files and old editors leave behind
_TOO_LARGE = f"is over the limit of {MAX_RECORD_CHARACTERS:,} characters for one record"
_TOO_DEEP = f"is nested more than {MAX_NESTING} levels deep"


def read_json(text: IO[str], name: str) -> Iterator[Record]:
    """Yields the objects of a JSON file, at its top level or in an array there, each with its line.

    `json` cannot stream, so it decodes one record at a time from a buffer that holds more than the largest record.
    """
    buffer = ""
    start = 0
    line = 1
    in_array = False
    try:
        while True:
            while len(buffer) - start <= MAX_RECORD_CHARACTERS + 16:
                if not (more := text.read(MAX_RECORD_CHARACTERS // 2)):
                    break
                buffer = buffer[start:] + more
                start = 0
            if start == len(buffer):
                break
            if gap := _BETWEEN_RECORDS.match(buffer, start):
                end = gap.end()
            elif buffer[start] == ("]" if in_array else "["):
                end = start + 1
                in_array = not in_array
            else:
                value, end = _decode(buffer, start, line)
                yield from _records(value, f"{name}, line {line}")
            line += buffer.count("\n", start, end)
            start = end
        if in_array:
            raise BadRecord("ends without the closing ]")
    except BadRecord as error:
        raise UserError(f"{name}, line {line} {error}.") from None


def parse_json(text: str) -> Any:
    """Parses JSON that a record holds as a string, under the same limits as a record."""
    try:
        return _within_limits(_DECODER.decode(text), text)
    except RecursionError:
        raise BadRecord(_TOO_DEEP) from None


def _decode(buffer: str, start: int, line: int) -> tuple[Any, int]:
    """Returns the JSON value at `start`, which is on `line` of its file, and the position after it."""
    try:
        value, end = _DECODER.raw_decode(buffer, start)
    except RecursionError:
        raise BadRecord(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        try:  # An unterminated string is reported at its start. A line break makes it fail where the buffer ends.
            _DECODER.raw_decode(buffer + "\n", start)
        except json.JSONDecodeError as located:
            if located.pos - start > MAX_RECORD_CHARACTERS:
                raise BadRecord(_TOO_LARGE) from None
        line += buffer.count("\n", start, error.pos)
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        raise BadRecord(f"is not valid JSON: {problem} at line {line}, column {error.colno}") from None
    except ValueError as error:  # an integer of thousands of digits
        raise BadRecord(f"cannot be read: {error}") from None
    return _within_limits(value, buffer[start:end]), end


def _records(value: Any, where: str) -> list[Record]:
    """Returns an object as one record, or the records that it wraps, as in {"version": 1, "data": [...]}."""
    if isinstance(value, list) and list(map(type, value)) == [str, str]:
        return [Record(where, {"prompt": value[0], "response": value[1]})]
    if isinstance(value, list) and value and all(isinstance(item, dict) and "role" in item for item in value):
        return [Record(where, {"messages": value})]
    if not isinstance(value, dict):
        raise BadRecord(f"holds {json.dumps(value)[:40]}, but a record must be a JSON object")
    if not any(map(role_of, value)):
        lists = [v for v in value.values() if isinstance(v, list) and v and all(isinstance(x, dict) for x in v)]
        roles = set(map(role_of, lists[0][0])) - {None} if len(lists) == 1 else set()
        has_speaker = "speaker" in roles or (roles and "speaker" in map(normalized, lists[0][0]))
        if roles and not (has_speaker and roles.isdisjoint(("response", "messages"))):  # Those are messages.
            shared = {key: text for key, text in value.items() if isinstance(text, str)}
            return [Record(f"{where}, record {n}", fields | shared | fields) for n, fields in enumerate(lists[0], 1)]
    elif rows := _row_numbers(value):
        return [Record(f"{where}, record {row}", {key: value[key][row] for key in value}) for row in rows]
    return [Record(where, value)]


def _row_numbers(value: dict[str, Any]) -> list[str]:
    """Returns the row labels, if this is what `DataFrame.to_json` writes by default: {column: {row: cell}}."""
    first = next(iter(value.values()))
    if not isinstance(first, dict) or not all(map(str.isdigit, first)):
        return []
    return list(first) if all(isinstance(each, dict) and each.keys() == first.keys() for each in value.values()) else []


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((repeated, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise BadRecord(f"has the key {repeated!r} twice")
    return fields


_DECODER = json.JSONDecoder(parse_float=FloatWithText, object_pairs_hook=_reject_duplicate_keys)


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
