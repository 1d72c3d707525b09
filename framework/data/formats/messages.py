"""Converts one message, in the format of OpenAI, ShareGPT, Anthropic or Gemini, to what chat templates expect."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard

from framework.data.formats.parts import CONTENT_KEYS, MEDIA_KEYS, REASONING_KEYS, Parts, are_parts, kind_of_part
from framework.data.formats.values import as_flag, as_list, as_text, parsed
from framework.data.sources.columns import snake_case
from framework.data.sources.records import BadRecord, UnsupportedContent

Message = dict[str, Any]

WRITTEN_AS_JSON = "a list or an object in place of text, which is written as JSON"
_SPEAKERS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "chatbot", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_SPEAKER_KEYS = "role", "from", "speaker", "author"
_LEARN_FLAGS = "weight train training trainable train_on learn loss loss_weight loss_mask loss_scale step_loss_mask"
_LEARN_FLAGS += " train_on_turn compute_loss calculate_loss supervised"
_HIDE_FLAGS = "masked is_masked ignore no_loss skip_loss"
_FLAGS = dict.fromkeys(_LEARN_FLAGS.split(), True) | dict.fromkeys(_HIDE_FLAGS.split(), False)
"""The value with which each loss flag lets a turn be learned."""
_KNOWN_KEYS = {"role", "from", "name", "tool_call_id", "tool_calls", "function_call"}
_KNOWN_KEYS |= {*CONTENT_KEYS, *REASONING_KEYS, *MEDIA_KEYS, *_FLAGS}


class ParsedMessage(NamedTuple):
    """The messages that one message of a record stands for. Tool results among its parts become their own."""

    messages: list[Message]
    learn: bool | None
    """What its loss flags say, if it has any."""
    notes: set[str]


class Arguments(dict[str, Any]):
    """A tool call's arguments, with the JSON `text` in which the record has them, as in OpenAI's format."""

    def __init__(self, arguments: Mapping[str, Any], text: str) -> None:
        super().__init__(arguments)
        self.text = text


def is_message(value: Any) -> bool:
    if not isinstance(value, dict) or "role" in value:
        return isinstance(value, dict)
    keys = set(map(snake_case, value))
    return "role" in keys or not (keys.isdisjoint(_SPEAKER_KEYS) or keys.isdisjoint(CONTENT_KEYS))


def is_known_key(key: str) -> bool:
    return snake_case(key) in _KNOWN_KEYS or snake_case(key) in _SPEAKER_KEYS


def speaker_of(message: Mapping[str, Any]) -> str | None:
    """Returns a message's role as templates name it, or `None` if it is unknown."""
    named = {snake_case(key): value for key, value in message.items()}
    return _SPEAKERS.get(str(next(filter(None, map(named.get, _SPEAKER_KEYS)), None)).strip().casefold())


def are_messages(value: Any) -> bool:
    """Whether a value is a list of messages, as opposed to other objects that have a `role`."""
    return isinstance(value, list) and all(map(is_message, value)) and any(map(speaker_of, value))


def are_whole_messages(value: Any) -> TypeGuard[list[Message]]:
    """Whether a value is a list of messages that ends in one with content. An answer may be an object with a `role`."""
    return are_messages(value) and not {*CONTENT_KEYS, "tool_calls"}.isdisjoint(map(snake_case, value[-1]))


def parse_message(given: Mapping[str, Any], number: int) -> ParsedMessage:
    """Converts the message at position `number`. Unknown keys are passed on, since the template may read them."""
    named = {snake_case(key) if snake_case(key) in _KNOWN_KEYS else key.strip().casefold(): given[key] for key in given}
    fields = {key: value for key, value in named.items() if value is not None}
    speaker = fields.pop(next((key for key in _SPEAKER_KEYS if key in fields), "role"), None)
    if (role := _SPEAKERS.get(str(speaker).strip().casefold())) is None:
        raise BadRecord(f"has the role {speaker!r:.40} in message {number}. Use system, user, assistant or tool")
    if any(map(fields.get, MEDIA_KEYS)):
        raise UnsupportedContent
    unknown = {key: value for key, value in fields.items() if key not in _KNOWN_KEYS}
    content = next((fields[key] for key in CONTENT_KEYS if key in fields), None)
    calls = as_list(fields.get("tool_calls", fields.get("function_call")), "tool calls")
    if role == "call":
        role = "assistant"
        calls = as_list(content, "tool calls")
        content = None
    elif unknown and not calls and named.keys().isdisjoint(CONTENT_KEYS):
        raise BadRecord(f"has no content in message {number}, only: {', '.join(map(repr, given))}")

    learn = _loss_flag(fields, number)
    parts = Parts()
    notes = set()
    if role != "tool" and isinstance(content, dict) and are_parts([content], strictly=True):
        content = [content]
    elif "parts" in fields and isinstance(content, list):
        content = [{"text": part} if isinstance(part, str) else part for part in content]
    if isinstance(content, list) and _holds_parts(role, content):
        parts = Parts(content)
        flags = {_loss_flag(part, number) is not False for part in content}
        if len(flags) > 1:
            raise BadRecord(f"has loss flags on some parts of message {number}. A turn is learned whole or not at all")
        content = "".join(parts.texts)
        learn = False if flags == {False} else learn
    elif isinstance(content, list | dict) and role != "tool":
        notes.add(WRITTEN_AS_JSON)

    message = unknown | {"role": role, "content": as_text(content)}
    message |= {key: fields[key] for key in ("name", "tool_call_id") if key in fields}
    if reasoning := as_text(next(filter(None, map(fields.get, REASONING_KEYS)), None)) + "".join(parts.thoughts):
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
    if calls := list(map(_call, calls + parts.calls)):
        message["tool_calls"] = calls
        arguments = [call["function"]["arguments"] for call in calls]
        if any(type(each) is dict and None in each.values() for each in arguments):
            notes.add("a null among a tool call's arguments, as exports from Parquet add them, which is learned")
    has_only_results = parts.results and not message["content"] and not calls
    if parts.results and role == "assistant":
        raise BadRecord(f"has a tool result inside the assistant's message {number}. Give it a message of its own")
    unknown_keys = [*unknown, *(key for key in parts.other_keys if key not in _FLAGS)]
    notes.update(f"the unknown key {key!r:.40} on a message" for key in unknown_keys)
    return ParsedMessage(parts.results if has_only_results else [*parts.results, message], learn, notes)


def _holds_parts(role: str, content: list[Any]) -> bool:
    """Whether a message's list is content parts. An answer or a tool's result may also be data that has a `type`."""
    is_data = role == "assistant" and are_parts(content) and bool(content) and not any(map(kind_of_part, content))
    return are_parts(content, strictly=role == "tool") and not is_data


def tool_call_forms(messages: list[Message]) -> Iterator[tuple[list[Message], list[str]]]:
    """Yields a conversation in each form in which a template may want its tool calls, the usual one first.

    Each form comes with texts that must not be in its rendering: JSON arguments, printed as a Python object.
    """
    arguments = [call["function"]["arguments"] for message in messages for call in message.get("tool_calls", ())]
    if not arguments:
        yield messages, []
        return
    printed = [str(each) for each in arguments if each and isinstance(each, Arguments)][:1]
    forbidden = [text for text in printed if not any(text in message["content"] for message in messages)]
    for no_content in "", None:
        for as_string in False, True:
            yield [_in_form(message, as_string, no_content) for message in messages], [] if as_string else forbidden


def _in_form(message: Message, as_string: bool, no_content: str | None) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        if as_string:
            arguments = arguments.text if isinstance(arguments, Arguments) else as_text(arguments)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"content": message["content"] or no_content, "tool_calls": calls}


def _loss_flag(fields: Mapping[str, Any], number: int) -> bool | None:
    """Whether a turn's loss flags let it be learned. One that forbids it is enough."""
    if fields.get("mask") is not None:
        raise BadRecord(
            f"has the key 'mask' in message {number}, which means opposite things to different tools. Rename it to "
            "'masked' if true hides the turn from the loss, or to 'loss' if true has it learned"
        )
    verdicts = []
    for key in sorted(_FLAGS.keys() & fields.keys()):
        if (flag := as_flag(fields[key])) is None:
            raise BadRecord(f"has the {key} {fields[key]!r:.40} in message {number}. It must be 0 or 1")
        verdicts.append(flag == _FLAGS[key])
    return all(verdicts) if verdicts else None


def _call(call: Any) -> dict[str, Any]:
    """Normalizes a tool call. Most templates want its arguments as an object."""
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord("has a tool call without a name")
    arguments: Any = next(filter(None, map(function.get, ("arguments", "input", "args", "parameters"))), {})
    if isinstance(arguments, str):
        text = arguments
        arguments = parsed(text, "tool call arguments")
        if isinstance(arguments, dict):
            is_json = text.lstrip("{ \n").startswith('"')
            arguments = Arguments(arguments, text if is_json else json.dumps(arguments, ensure_ascii=False))
    call_id = call.get("id") or call.get("toolUseId")
    identity = {"id": call_id} if call_id else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
