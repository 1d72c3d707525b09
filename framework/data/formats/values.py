"""Reads a record's values as the text or the lists that a conversation needs."""

import json
import math
import re
from typing import Any, TypeGuard

from framework.data.formats.python_repr import repr_to_json
from framework.data.sources.json_reader import parse_json
from framework.data.sources.records import BadRecord, FloatWithText, UnsupportedContent

_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def as_text(value: Any) -> str:
    """Returns a value as it was typed, and a list or an object as JSON."""
    match value:
        case str():
            return value
        case FloatWithText():
            return value.text
        case None:
            return ""
        case float() if math.isnan(value):  # how pandas writes an empty cell
            return ""
        case bool() | list() | dict():
            return json.dumps(value, ensure_ascii=False, default=as_text)
        case BadRecord():  # a cell of a workbook
            raise value
        case bytes():
            raise UnsupportedContent("binary data")
        case _:
            return str(value)


def as_list(value: Any, what: str) -> list[Any]:
    """Returns a value as a list, parsing the text in which table cells and ShareGPT hold lists."""
    if isinstance(value, str):
        value = parsed(value, what) if value.strip() else None
    if isinstance(value, dict):
        return [value]
    if value is None or isinstance(value, list):
        return value or []
    raise BadRecord(f"has {what} that should be a list, not {value!r:.40}")


def are_texts(value: Any) -> TypeGuard[list[str]]:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def as_flag(value: Any) -> bool | None:
    """Returns true, false, 1 or 0 as a `bool`, also from a table's cell, and anything else as `None`."""
    return _TRUTH.get(str(value).strip().casefold()) if isinstance(value, str | int | float) else None


def as_number(value: Any) -> float | None:
    """Returns a finite number, also from a table's cell or from true or false, and anything else as `None`."""
    flag = as_flag(value)
    try:
        number = float(value if flag is None else flag)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def parsed(text: str, what: str) -> Any:
    """Parses JSON, or a list or dictionary as Python prints it, which is how pandas writes one into a cell."""
    try:
        return parse_json(text)
    except ValueError as error:
        try:
            return parse_json(repr_to_json(text))
        except ValueError:
            if re.search(r"[\d}],?\s+\.\.\.,?\s", text):
                raise BadRecord(f"has {what} that NumPy shortened with '...'. Save the table as Parquet") from None
            raise BadRecord(f"has {what} that should be JSON, but: {error}") from None
