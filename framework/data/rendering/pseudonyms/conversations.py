"""The texts of a record that pseudonyms apply to."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

from framework.data.formats.conversations import Conversation
from framework.data.formats.messages import Arguments, Message

Example = TypeVar("Example", bound=Conversation | str)
Treat = Callable[[str, str], str]
"""Takes a text, and a label that tells a model what the text is, such as "password: "."""

_STRUCTURE = "role", "type"
_CALL_ID = "id"
"""The label of a call's id, which a model would take for a credential."""
_KEY = "for "
"""The label of a key in a call's arguments."""
_PARAMETER_NAME = re.compile(r"[a-z_]\w*", re.ASCII)


def texts_in(example: Conversation | str) -> list[tuple[str, str]]:
    """Lists what a model should read, each text after its label. It leaves out calls' ids and parameters' names."""
    texts = []

    def note(text: str, label: str) -> str:
        is_parameter = label == _KEY and _PARAMETER_NAME.fullmatch(text)
        if label != _CALL_ID and not is_parameter:
            texts.append((label, text))
        return text

    treated(example, note)
    return texts


def treated(example: Example, treat: Treat) -> Example:
    """Applies `treat` to plain text, or to a conversation's messages, tool calls and tools."""
    if isinstance(example, str):
        return cast(Example, treat(example, ""))
    messages = [_in_message(message, treat) for message in example.messages]
    return replace(example, messages=messages, tools=_in_value(example.tools, treat))


def _in_message(message: Message, treat: Treat) -> Message:
    if "reasoning_content" not in message:
        return _in_value(message, treat)
    new = _in_value(message | {"thinking": None}, treat)  # It is the same text, and counts once.
    return new | {"thinking": new["reasoning_content"]}


def _in_value(value: Any, treat: Treat) -> Any:
    if isinstance(value, str):
        return treat(value, "")
    if isinstance(value, list):
        return [_in_value(item, treat) for item in value]
    if not isinstance(value, dict):
        return value
    new = {}
    for key, item in value.items():
        if key == "arguments":
            new[key] = _in_arguments(item, treat, "")
        elif key in ("id", "tool_call_id") and isinstance(item, str):
            new[key] = treat(item, _CALL_ID)
        else:
            new[key] = item if key in _STRUCTURE and isinstance(item, str) else _in_value(item, treat)
    return new


def _in_arguments(value: Any, treat: Treat, label: str) -> Any:
    """In a call's arguments, keys and whole numbers may be identifiers too."""
    if isinstance(value, str):
        return treat(value, label)
    if isinstance(value, list):
        return [_in_arguments(item, treat, label) for item in value]
    if type(value) is int or (isinstance(value, float) and value.is_integer()):
        digits = treat(str(int(value)), label)
        if digits == str(int(value)):
            return value
        return int(digits) if str(int(digits)) == digits else digits
    if not isinstance(value, dict):
        return value
    new = {
        _in_arguments(key, treat, _KEY): _in_arguments(item, treat, f"{label}{key}: ") for key, item in value.items()
    }
    if not isinstance(value, Arguments):
        return new
    return value if new == value else Arguments(new, json.dumps(new, ensure_ascii=False))
