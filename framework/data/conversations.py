"""Converts a record of any layout to a conversation, as chat templates expect it, or to plain text."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from framework.data.json_reader import parse_json
from framework.data.records import MAX_MESSAGES, BadRecord, Dropped, TypedFloat, UnsupportedMedia

Message = dict[str, Any]

_SPEAKERS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_CONTENT_KEYS = "content", "value", "text"
_REASONING_KEYS = "reasoning_content", "reasoning", "thinking"
_MEDIA = "images, audio or video"
_MEDIA_KEYS = "image", "images", "audio", "video", "videos"


@dataclass
class Conversation:
    """Chat messages and tools in the form that `apply_chat_template` takes."""

    messages: list[Message] = field(default_factory=list)
    supervised: list[int] = field(default_factory=list)
    """The indices of the messages that count towards the loss."""
    tools: list[Any] | None = None

    def add(self, role: str, content: str, *, learn: bool = True, **more: Any) -> None:
        if learn and role == "assistant" and (content.strip() or more.get("tool_calls")):
            self.supervised.append(len(self.messages))
        self.messages.append({"role": role, "content": content, **more})


def instances(values: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Expands a Self-Instruct task to one record per instance. Any other record is returned alone."""
    if "instances" not in values:
        return [values]
    found = _list(values["instances"], "instances")
    if not all(isinstance(instance, dict) and "output" in instance for instance in found):
        raise BadRecord("has an instance without an output")
    return [{**values, "input": one.get("input"), "response": one["output"]} for one in found or [{"output": ""}]]


def to_example(values: Mapping[str, Any]) -> Conversation | str:
    """Converts a record's values, keyed by role, to a conversation or to plain text."""
    if "text" in values:
        if not (text := _text(values["text"], "text")).strip():
            raise Dropped("empty text")
        return text
    if values.get("media"):
        raise UnsupportedMedia(_MEDIA)

    conversation = Conversation(tools=[_tool(tool) for tool in _list(values.get("tools"), "tools")] or None)
    if system := _text(values.get("system"), "system prompt"):
        conversation.add("system", system)
    if "messages" in values:
        _add_messages(conversation, _list(values["messages"], "messages"))
    else:
        _add_pair(conversation, values)
    if not conversation.supervised:
        raise Dropped("no answer")
    if len(conversation.messages) > MAX_MESSAGES:
        raise BadRecord(f"has {len(conversation.messages):,} messages, over the limit of {MAX_MESSAGES:,}. Split it")
    return conversation


def _add_pair(conversation: Conversation, values: Mapping[str, Any]) -> None:
    for turn in _list(values.get("history"), "history"):
        if isinstance(turn, dict):
            _add_messages(conversation, [turn])
        elif isinstance(turn, list) and len(turn) == 2:
            conversation.add("user", _text(turn[0], "history"))
            conversation.add("assistant", _text(turn[1], "history"))
        else:
            raise BadRecord("has a history that is not a list of [prompt, response] pairs")

    if _are_messages(prompt := values.get("prompt")):
        _add_messages(conversation, prompt or [], learn=False)
    else:
        parts = [text for text in (_text(prompt, "prompt"), _text(values.get("input"), "input")) if text.strip()]
        if not parts:
            raise Dropped("no prompt")
        conversation.add("user", "\n\n".join(parts))

    if _are_messages(values["response"]):
        _add_messages(conversation, values["response"])
    else:
        conversation.add("assistant", _text(values["response"], "response"))


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, dict) and "role" in m for m in value)


def _add_messages(conversation: Conversation, messages: list[Any], *, learn: bool = True) -> None:
    """Appends messages in OpenAI's or ShareGPT's format to the conversation."""
    for number, given in enumerate(messages, start=1):
        if not isinstance(given, dict):
            raise BadRecord(f"has a message {number} that is not an object with a role and a content")
        named = {key.strip().casefold(): value for key, value in given.items()}
        message = {key: value for key, value in named.items() if value is not None}
        speaker = message.get("role", message.get("from"))
        role = _SPEAKERS.get(str(speaker).strip().casefold())
        if role is None:
            raise BadRecord(f"has the role {speaker!r} in message {number}. Use system, user, assistant or tool")
        if any(message.get(key) for key in _MEDIA_KEYS):
            raise UnsupportedMedia(_MEDIA)
        weight = message.get("weight", message.get("train", 1))
        if weight not in (0, 1, "0", "1"):
            raise BadRecord(f"has the weight {weight!r} in message {number}. It must be 0 or 1")

        content = next((message[key] for key in _CONTENT_KEYS if key in message), None)
        calls = _list(message.get("tool_calls", message.get("function_call")), "tool calls")
        if role == "call":
            role, content, calls = "assistant", None, _list(content, "tool calls")
        elif not calls and named.keys().isdisjoint(_CONTENT_KEYS):
            raise BadRecord(f"has no content in message {number}, only: {', '.join(map(repr, given))}")
        if role == "tool" and isinstance(content, dict):
            content = json.dumps(content, ensure_ascii=False)
        more = {key: message[key] for key in ("name", "tool_call_id") if key in message}
        if reasoning := next(filter(None, map(message.get, _REASONING_KEYS)), None):
            more["reasoning_content"] = _text(reasoning, f"reasoning in message {number}")
        if calls:
            more["tool_calls"] = [_call(call) for call in calls]
        conversation.add(role, _text(content, f"message {number}"), learn=learn and bool(int(weight)), **more)


def _call(call: Any) -> dict[str, Any]:
    """Normalizes a tool call. Templates want its arguments as an object, where OpenAI's format has a string."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord("has a tool call without a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _parsed(arguments, "tool call arguments")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tool(tool: Any) -> Any:
    if not isinstance(tool, dict):
        raise BadRecord("has a tool that is not an object")
    return tool if "function" in tool else {"type": "function", "function": tool}


def _list(value: Any, what: str) -> list[Any]:
    """Returns a value as a list, parsing the JSON text in which table cells and ShareGPT hold lists."""
    if isinstance(value, str):
        value = _parsed(value, what) if value.strip() else None
    if isinstance(value, dict):
        return [value]
    if value is None or isinstance(value, list):
        return value or []
    raise BadRecord(f"has {what} that should be a list, not {value!r:.40}")


def _parsed(text: str, what: str) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        raise BadRecord(f"has {what} that should be JSON, but: {error}") from None


def _text(value: Any, what: str) -> str:
    match value:
        case str():
            return value
        case TypedFloat():
            return value.text
        case None:
            return ""
        case float() if math.isnan(value):  # how pandas writes an empty cell
            return ""
        case bool():
            return json.dumps(value)
        case list() if all(isinstance(part, dict) and "type" in part for part in value):
            if any(part["type"] not in ("text", "input_text", "output_text") for part in value):
                raise UnsupportedMedia(_MEDIA)
            return "".join(_text(next(filter(None, map(part.get, _CONTENT_KEYS)), None), what) for part in value)
        case list() | dict() | bytes():
            raise BadRecord(f"has a {type(value).__name__} as its {what}, where text belongs: {value!r:.60}")
        case _:
            return str(value)
