"""A conversation as chat templates expect it, built from messages or from questions with their answers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from framework.data.formats.messages import Message, are_messages, are_whole_messages, is_message, parse_message
from framework.data.formats.parts import are_parts
from framework.data.formats.values import are_texts, as_list, as_text, parsed
from framework.data.sources.columns import role_of
from framework.data.sources.records import BadRecord, Record, check_size

_OBJECTS = re.compile(r"""\s*\[?\s*["']?\{""")
_MESSAGE_KEY = re.compile(r"""["'](role|from|speaker|author|type)\\?["']\s*:""", re.IGNORECASE)


@dataclass
class Conversation:
    """Chat messages and tools in the form that `apply_chat_template` takes."""

    messages: list[Message] = field(default_factory=list)
    supervised: list[int] = field(default_factory=list)
    """The indices of the messages that count towards the loss."""
    tools: list[Any] | None = None
    notes: set[str] = field(default_factory=set)
    """Warnings about a record that is still used."""
    _learns_last: bool = field(default=True, init=False)
    """Whether the flags of the last message let it be learned."""

    def add(self, role: str, content: str, learn: bool = True) -> None:
        self._append({"role": role, "content": content}, learn)

    def extend(self, given: list[Any], learn: bool = True) -> None:
        """Appends a record's messages, in any format that `flattened` and `parse_message` read."""
        flat = list(flattened(given))
        check_size(messages=len(flat))
        for number, fields in enumerate(flat, start=1):
            if len(fields) == 2 and fields.get("role") in ("user", "assistant") and type(fields.get("content")) is str:
                self.add(fields["role"], fields["content"], learn)  # Most messages need no parsing.
                continue
            messages, flag, notes = parse_message(fields, number)
            self.notes |= notes
            for message in messages:
                self._append(message, learn and flag is not False)
                if flag and message["role"] != "assistant":
                    self.notes.add("a loss flag on a turn that is not the assistant's, and is not learned")

    def set_default_system(self, system: str | None) -> None:
        """Gives the conversation a system prompt, unless it has one."""
        if not system:
            return
        first = self.messages[0]
        if first["role"] != "system":
            self.messages.insert(0, {"role": "system", "content": system})
            self.supervised = [index + 1 for index in self.supervised]
        elif not first["content"].strip():
            first["content"] = system

    def _append(self, message: Message, learn: bool) -> None:
        if self._continues_turn(message, learn):
            message = _joined(self.messages.pop(), message)
        index = len(self.messages)
        if learn and message["role"] == "assistant" and _has_content(message) and self.supervised[-1:] != [index]:
            if self.supervised[-1:] == [index - 1]:
                self.notes.add("two assistant turns in a row, each of which is learned with its stop")
            self.supervised.append(index)
        if message["role"] == "user" and not message["content"].strip():
            self.notes.add("an empty user turn")
        self.messages.append(message)
        self._learns_last = learn

    def _continues_turn(self, message: Message, learn: bool) -> bool:
        """Whether a message is part of the previous assistant turn: it adds calls, or follows the turn's reasoning."""
        if not self.messages or not self.messages[-1]["role"] == message["role"] == "assistant":
            return False
        before = self.messages[-1]
        if not _has_content(before) and "reasoning_content" not in before:
            return "tool_calls" in message
        return ("tool_calls" in message or not _has_content(before)) and self._learns_last == learn


def with_conversations(record: Record) -> Record:
    """Parses the values that hold messages or content parts, for example as JSON in a cell, into lists of those."""
    return record._replace(fields={column: _as_messages(value) for column, value in record.fields.items()})


def _as_messages(value: Any) -> Any:
    first = value[0] if isinstance(value, list) and value else value
    is_message_text = isinstance(first, str) and _OBJECTS.match(first) and _MESSAGE_KEY.search(first)
    if not is_message_text and not isinstance(first, dict):
        return value
    try:
        items = as_list(value, "messages")
        if are_messages(items):
            return items if are_whole_messages(items) else value
        is_list = isinstance(value, str) and value.lstrip().startswith("[")
        if is_list and are_parts(items, strictly=True) and all(len(part) > 1 for part in items):
            return items
        if len(items) == 1 and isinstance(items[0], dict) and are_messages(items[0].get("messages")):
            return items[0]  # a request, as in OpenAI's preference data
        objects = [parsed(item, "messages") if isinstance(item, str) else item for item in items]
        messages = list(flattened(objects)) if all(map(is_message, objects)) else []
        if are_whole_messages(messages):
            return messages
    except BadRecord:
        pass
    return value


def flattened(given: list[Any]) -> Iterator[dict[str, Any]]:
    """Yields a list's messages. An item may also be a question with its answer, as an object or a list of two."""
    if are_texts(given) and len(given) % 2 == 0 and not given[0].startswith("{"):  # user and assistant in turn
        given = [given[start : start + 2] for start in range(0, len(given), 2)]
    for number, item in enumerate(given, start=1):
        if isinstance(item, str) and item.startswith("{"):
            item = parsed(item, "messages")
        if is_message(item) and all(isinstance(column, list) for column in item.values()):  # as `datasets` nests them
            if len(set(map(len, item.values()))) > 1:
                raise BadRecord("has its messages as lists of different lengths")
            yield from (dict(zip(item, row, strict=True)) for row in zip(*item.values(), strict=True))
        elif are_messages(item):
            yield from item
        elif isinstance(item, list) and len(item) == 2:
            yield from ({"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]})
        elif not isinstance(item, dict):
            raise BadRecord(f"has a message {number} that is not an object with a role and a content, nor a pair")
        elif is_message(item) or "response" not in map(role_of, item):
            yield item
        else:
            roles = {role_of(key): key for key in item}
            keys = [roles[role] for role in ("prompt", "input") if role in roles]
            rest = {key: item[key] for key in item if key not in (*keys, roles["response"], roles.get("system"))}
            if system := item.get(roles.get("system")):
                yield {"role": "system", "content": system}
            yield {"role": "user", "content": "\n\n".join(filter(None, (as_text(item[key]) for key in keys)))}
            yield rest | {"role": "assistant", "content": item[roles["response"]]}


def _joined(first: Message, second: Message) -> Message:
    """Returns two of an assistant's messages as one."""
    joined = second | first
    for key in "content", "reasoning_content", "thinking":
        if second.get(key, "").strip():
            joined[key] = f"{first[key]}\n\n{second[key]}" if first.get(key, "").strip() else second[key]
    if "tool_calls" in second:
        joined["tool_calls"] = first.get("tool_calls", []) + second["tool_calls"]
    return joined


def _has_content(message: Message) -> bool:
    return bool(message["content"].strip()) or "tool_calls" in message
