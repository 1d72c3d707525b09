"""What every reader yields, and the limits on it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

MAX_RECORD_CHARACTERS = 16_000_000
MAX_NESTING = 64
MAX_MESSAGES = 2_000
"""Each answer costs one more rendering of its whole conversation."""


class Record(NamedTuple):
    where: str
    """The file and the line or row, for messages."""
    fields: Mapping[str, Any]
    dropped: str | None = None
    """The reason, if the reader already knows that this is no data."""
    remark: str | None = None
    """What the user should hear about the file."""


class BadRecord(Exception):
    """The record is broken. The message continues a sentence that starts with where it is."""


class Dropped(Exception):
    """The record is sound but teaches nothing. The message is the reason under which it is counted."""


class Unrenderable(Exception):
    """The model's input has no room for a part of the record. The message names that part."""


class TypedFloat(float):
    """A number that remembers how it was written, so that an answer of 1.50 does not become 1.5."""

    text: str

    def __new__(cls, text: str) -> "TypedFloat":
        number = super().__new__(cls, text)
        number.text = text
        return number
