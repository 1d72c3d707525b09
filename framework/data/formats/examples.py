"""Converts a record of any data format to a conversation or to plain text."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from framework.data.formats.comparisons import refuse_ranked
from framework.data.formats.conversations import Conversation, flattened
from framework.data.formats.messages import WRITTEN_AS_JSON, are_messages, are_whole_messages, parse_message, speaker_of
from framework.data.formats.parts import are_parts
from framework.data.formats.values import are_texts, as_list, as_text, parsed
from framework.data.sources.records import BadRecord, Dropped, UnsupportedContent, check_size

_TRANSCRIPT_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def instances(values: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Expands a Self-Instruct task to one record per instance. Any other record is returned alone."""
    if "instances" not in values:
        return [values]
    found = as_list(values["instances"], "instances")
    if not all(isinstance(instance, dict) and "output" in instance for instance in found):
        raise BadRecord("has an instance without an output")
    return [{**values, "input": one.get("input"), "response": one["output"]} for one in found or [{"output": ""}]]


def to_example(values: Mapping[str, Any], default_system: str | None = None) -> Conversation | str:
    """Converts a record's values, keyed by role, to a conversation or to plain text."""
    if are_whole_messages(values.get("text")):
        values = {"messages": values["text"]}
    refuse_ranked(values.get("response"))
    is_bare = values.keys() <= {"chosen", "rejected"} and isinstance(transcript(values["chosen"]), str)
    is_bare = is_bare and not are_messages(values.get("rejected"))
    if "text" in values or is_bare:  # A chosen text with no prompt beside it is a document.
        text = _text(values["chosen" if is_bare else "text"], set())
        if not text.strip():
            raise Dropped("empty text")
        check_size(characters=len(text))
        return text
    request = values.get("input")
    if isinstance(request, dict) and "messages" in request and "chosen" in values:
        values = {**values, "input": None, "prompt": request["messages"], "tools": request.get("tools")}  # OpenAI's
    conversation = _start_conversation(values)
    if "chosen" in values:
        _add_preferred(conversation, values)
    elif "messages" in values:
        conversation.extend(as_list(transcript(values["messages"]), "messages"))
    else:
        _add_pair(conversation, values)
    if not conversation.supervised:
        raise Dropped("no answer")
    check_size(sum(len(message["content"]) for message in conversation.messages), len(conversation.messages))
    conversation.set_default_system(default_system)
    return conversation


def to_prompt(values: Mapping[str, Any], default_system: str | None) -> Conversation:
    """Converts a record's values to a prompt for generation, without any answer at its end."""
    conversation = _start_conversation(values)
    if "messages" in values:
        conversation.extend(as_list(values["messages"], "messages"))
    else:
        conversation.extend(as_list(values.get("history"), "history") + _prompt(values, conversation.notes))
    while conversation.messages and conversation.messages[-1]["role"] == "assistant":
        conversation.messages.pop()
    if all(message["role"] == "system" for message in conversation.messages):
        raise Dropped("no prompt")
    conversation.set_default_system(default_system)
    return conversation


def _start_conversation(values: Mapping[str, Any]) -> Conversation:
    """A conversation with the record's tools and its system prompt."""
    if values.get("media") not in (None, "", [], "[]", {}, 0):  # A table has "[]" for an empty list.
        raise UnsupportedContent
    conversation = Conversation(tools=list(_tools(as_list(values.get("tools"), "tools"))) or None)
    system = values.get("system")
    if are_whole_messages(system):
        conversation.extend([system[0] | {"role": "system"}] if len(system) == 1 else system, learn=False)
    elif isinstance(system, dict) and "parts" in system:  # Gemini's
        conversation.extend([system | {"role": "system"}])
    elif system and are_parts(system):
        conversation.extend([{"role": "system", "content": system}])
    elif system := _text(system, conversation.notes):
        conversation.add("system", system)
    return conversation


def _add_pair(conversation: Conversation, values: Mapping[str, Any]) -> None:
    if "history" in values:
        conversation.extend(as_list(values["history"], "history"))
    prompt = values.get("prompt")
    response = values["response"]
    has_input = bool(values.get("input"))  # An empty object, 0 and false are none.
    if isinstance(prompt, str) and isinstance(response, str) and prompt.strip() and not has_input:
        conversation.add("user", prompt)
        conversation.add("assistant", response)
    elif are_texts(prompt) and are_texts(response) and len(prompt) == len(response) and not has_input:
        conversation.extend(list(map(list, zip(prompt, response, strict=True))))
        conversation.notes.add("lists of prompts and responses, which are read as the turns of one conversation")
    else:
        _add_answer(conversation, _prompt(values, conversation.notes), _answer(response, conversation.notes))


def _add_preferred(conversation: Conversation, values: Mapping[str, Any]) -> None:
    """Adds the chosen answer of a preference record. The turns that lead to it were not judged, and are context."""
    chosen, rejected = (_answer(transcript(values.get(key)), conversation.notes) for key in ("chosen", "rejected"))
    if not any(map(values.get, ("messages", "prompt", "input"))):
        chosen = _with_prompt_of(chosen, rejected)
        rejected = _with_prompt_of(rejected, chosen)
    if chosen == rejected:
        raise Dropped("the chosen answer is also the rejected one")
    if (messages := as_list(values.get("messages"), "messages")) == chosen:
        conversation.extend(messages)
        return
    conversation.extend(as_list(values.get("history"), "history"), learn=False)
    if prompt := list(flattened(messages)):
        prompt = prompt[:-1] if _identity(prompt[-1])[0] == "assistant" else prompt
    elif values.get("prompt") or values.get("input") or len(chosen) == 1:
        prompt = _prompt(values, conversation.notes)
    _add_answer(conversation, prompt, chosen, context=min(_shared(chosen, rejected), len(chosen) - 1))


def _with_prompt_of(side: list[Any], other: list[Any]) -> list[Any]:
    """Gives a bare answer the other side's conversation through its last user turn, as ms-swift does."""
    own, others = ([n for n, message in enumerate(each) if speaker_of(message) == "user"] for each in (side, other))
    is_empty = side == [{"role": "assistant", "content": ""}]
    return other[: others[-1] + 1] + side if others and not own and not is_empty else side


def _add_answer(conversation: Conversation, prompt: list[Any], answer: list[Any], context: int = 0) -> None:
    """Adds a prompt and its answer, which may repeat the prompt. Its first `context` messages are not learned."""
    check_size(messages=max(len(prompt), len(answer)))
    asked = [each for each in map(_identity, prompt) if each[0] != "system"] if len(answer) > 1 else []
    if asked:
        identities = [_identity(message) for message in answer]
        if repeated := [
            end for end in range(len(asked), len(identities)) if identities[end - len(asked) : end] == asked
        ]:
            has_system = identities[0][0] == "system"
            prompt = [message for message in prompt if _identity(message)[0] == "system" and not has_system]
            context = max(context, repeated[0])
        elif asked[-1][0] == "user" and identities[0][0] in ("system", "user"):
            conversation.notes.add("a response that starts a conversation of its own, after the prompt")
    conversation.extend(prompt + answer[:context], learn=False)
    conversation.extend(answer[context:])


def _prompt(values: Mapping[str, Any], notes: set[str]) -> list[Any]:
    prompt = transcript(values.get("prompt")) if "chosen" in values else values.get("prompt")
    for given in prompt, None if prompt else values.get("input"):
        if isinstance(given, list) and are_messages(given):
            return given
    parts = [text for text in (_text(prompt, notes), _text(values.get("input"), notes)) if text.strip()]
    if not parts:
        raise Dropped("no prompt")
    return [{"role": "user", "content": "\n\n".join(parts)}]


def _answer(response: Any, notes: set[str]) -> list[Any]:
    """Returns a response as messages."""
    messages = [response] if isinstance(response, dict) else response
    if are_whole_messages(messages):
        return messages
    return [{"role": "assistant", "content": response if are_parts(response, True) else _text(response, notes)}]


def transcript(value: Any) -> Any:
    """Splits a dialogue that is written as `Human: …` and `Assistant: …`, as in preference data, into messages."""
    start = _TRANSCRIPT_TURN.match(value) if isinstance(value, str) else None
    if not start or start[1] != "Human":
        return value
    _, *pieces = _TRANSCRIPT_TURN.split(value)
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": role, "content": text} for role, text in turns if text.strip()]


def _identity(given: Mapping[str, Any]) -> tuple[str, str, Any]:
    """A message's role, text and tool calls, by which messages of different formats are compared."""
    message = parse_message(given, 1).messages[-1]
    return message["role"], message["content"].strip(), message.get("tool_calls")


def _shared(messages: list[Any], others: list[Any]) -> int:
    pairs = zip(messages, others, strict=False)
    return len(list(itertools.takewhile(lambda pair: _identity(pair[0]) == _identity(pair[1]), pairs)))


def _text(value: Any, notes: set[str]) -> str:
    if isinstance(value, list | dict):
        if not value and isinstance(value, list):
            return ""
        if are_parts(value, strictly=True):
            return parse_message({"role": "user", "content": value}, 1).messages[-1]["content"]
        notes.add(WRITTEN_AS_JSON)
    return as_text(value)


def _tools(given: list[Any]) -> Iterator[dict[str, Any]]:
    """Yields tools in OpenAI's format, also from bare functions and from Anthropic's and Gemini's formats."""
    for tool in given:
        tool = parsed(tool, "tools") if isinstance(tool, str) else tool
        if not isinstance(tool, dict):
            raise BadRecord("has a tool that is not an object")
        if declared := tool.get("functionDeclarations"):
            yield from _tools(as_list(declared, "tools"))
        elif "function" in tool:
            yield tool
        else:
            function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
            yield {"type": "function", "function": function}
