"""The texts of a record that pseudonyms apply to."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar, cast

from framework.data.formats.conversations import Conversation
from framework.data.formats.messages import Arguments, Message

Example = TypeVar("Example", bound=Conversation | str)
Treat = Callable[[str], str]

_STRUCTURE = "role", "type"
_CALL_IDS = "id", "tool_call_id"


def texts_in(example: Conversation | str) -> Iterator[str]:
    """Yields what a model should read. A call's argument comes after its name, as in "password: hunter2"."""
    return _texts(example if isinstance(example, str) else [example.messages, example.tools], None)


def _texts(value: Any, label: str | None) -> Iterator[str]:
    """`label` is the keys that lead to a value within a call's arguments, and `None` outside them."""
    if isinstance(value, list):
        for item in value:
            yield from _texts(item, label)
    elif isinstance(value, dict):
        for key, item in value.items():
            if label is not None:
                yield from _texts(item, f"{label}{key}: ")
            elif not (key in _STRUCTURE + _CALL_IDS and isinstance(item, str)):
                yield from _texts(item, "" if key == "arguments" else None)
    elif label is not None:
        yield f"{label}{value}"
    elif isinstance(value, str):
        yield value


def treated(example: Example, treat: Treat) -> Example:
    """Applies `treat` to plain text, or to a conversation's messages, tool calls and tools."""
    if isinstance(example, str):
        return cast(Example, treat(example))
    messages = [_in_message(message, treat) for message in example.messages]
    return replace(example, messages=messages, tools=_in_value(example.tools, treat))


def _in_message(message: Message, treat: Treat) -> Message:
    if "reasoning_content" not in message:
        return _in_value(message, treat)
    new = _in_value(message | {"thinking": None}, treat)  # It is the same text, and counts once.
    return new | {"thinking": new["reasoning_content"]}


def _in_value(value: Any, treat: Treat, is_data: bool = False) -> Any:
    """Treats at any depth. In a call's arguments (`is_data`), keys and whole numbers may be identifiers too."""
    if isinstance(value, str):
        return treat(value)
    if isinstance(value, list):
        return [_in_value(item, treat, is_data) for item in value]
    if type(value) is int and is_data:
        digits = treat(str(value))
        return int(digits) if str(int(digits)) == digits else digits
    if not isinstance(value, dict):
        return value
    new = {}
    for key, item in value.items():
        if is_data:
            new[_in_value(key, treat, True)] = _in_value(item, treat, True)
        else:
            is_structure = key in _STRUCTURE and isinstance(item, str)
            new[key] = item if is_structure else _in_value(item, treat, key == "arguments")
    if not isinstance(value, Arguments):
        return new
    return value if new == value else Arguments(new, json.dumps(new, ensure_ascii=False))
