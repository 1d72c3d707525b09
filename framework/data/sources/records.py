"""The record that every reader yields, the limits on its size, and the errors that it can cause."""

from collections.abc import Mapping
from typing import Any, NamedTuple

MAX_RECORD_CHARACTERS = 16_000_000
MAX_NESTING = 64
MAX_MESSAGES = 2_000


class Record(NamedTuple):
    """One JSON object, table row or block of text from a data file."""

    where: str
    """The file and the line or row, for messages."""
    fields: Mapping[str, Any]
    dropped: str | None = None
    """The reason to drop it, if the reader already knows that it is not data."""
    warning: str | None = None
    """A warning about the file."""


class BadRecord(Exception):
    """A malformed record, which stops the run. The message continues a sentence that starts with its location."""


class Dropped(Exception):
    """A valid record with nothing to train on. The message is the reason under which it is counted."""


class Unrenderable(Exception):
    """The chat template cannot render a part of the record. The message names that part."""


class UnsupportedContent(Unrenderable):
    """The record has something other than text and tool calls, such as images. No other chat template would help."""

    def __init__(self, part: str = "images, audio or video") -> None:
        super().__init__(part)


class FloatWithText(float):
    """A float that keeps its source text, so that an answer of 1.50 does not become 1.5."""

    text: str

    def __new__(cls, text: str) -> "FloatWithText":
        number = super().__new__(cls, text)
        number.text = text
        return number


def check_size(characters: int = 0, messages: int = 0) -> None:
    if messages > MAX_MESSAGES:
        raise BadRecord(f"has {messages:,} messages, over the limit of {MAX_MESSAGES:,}. Split it")
    if characters > MAX_RECORD_CHARACTERS:
        raise BadRecord(f"is over the limit of {MAX_RECORD_CHARACTERS:,} characters for one record. Split it")
