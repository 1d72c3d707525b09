"""Finds the parts of a conversation that a chat template leaves out silently."""

from typing import Any

from framework.data.formats.messages import Message
from framework.data.rendering.chat_template import ChatTemplate, Tools
from framework.data.rendering.markers import PLACEHOLDER
from framework.data.sources.records import Unrenderable

_TEXT_MARK = f"{PLACEHOLDER}{PLACEHOLDER}"
_CALL_MARK = f"{PLACEHOLDER}_"


class OmissionCheck:
    """Marks a message's text and calls, and looks for the marks in the rendering. Each shape is tried once.

    Marking changes no role, order or id. If the template still fails, it has at least read the part.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._notes: dict[tuple[Any, ...], set[str]] = {}

    def check(self, messages: list[Message], tools: Tools, first: int) -> set[str]:
        """Checks the messages from `first` on, of which the last is the turn to be learned.

        Raises `Unrenderable` if the tools or a whole message are left out. Returns notes if a part of one is.
        """
        kind = first == 0, bool(tools), *map(_kind, messages[first:])
        if kind not in self._notes:
            notes = self._check_tools(messages, tools) if tools else set()
            # Of similar messages, such as the results of many calls, the first and the last stand for all.
            kinds = [(_kind(messages[index]), index) for index in range(first, len(messages))]
            for index in sorted({*dict(kinds).values(), *dict(reversed(kinds)).values()}):
                notes |= self._check_message(messages, tools, index)
            self._notes[kind] = notes
        return self._notes[kind]

    def _check_tools(self, messages: list[Message], tools: Tools) -> set[str]:
        if self._try(messages, None, False) != self._template.render(messages, tools):
            return set()
        if "tool_calls" not in self._template.source:  # Some models know calls, and are never shown the tools.
            raise Unrenderable("tools")
        return {"the list of tools left out by the template"}

    def _check_message(self, messages: list[Message], tools: Tools, index: int) -> set[str]:
        message = messages[index]
        role = message["role"]
        text = message["content"]
        calls = message.get("tool_calls", [])
        marked = message | ({"content": text + _TEXT_MARK} if text else {})
        if calls:
            marked["tool_calls"] = [
                call | {"function": call["function"] | {"name": call["function"]["name"] + _CALL_MARK}}
                for call in calls
            ]
        # An answer has to show when it is the last turn, and any other message in the prompt for the next answer.
        later = [] if role == "assistant" else messages[index + 1 : -1]
        if (rendered := self._try([*messages[:index], marked, *later], tools, role != "assistant")) is None:
            return set()
        lacks_text = text and _TEXT_MARK not in rendered
        shown_calls = rendered.count(_CALL_MARK)
        if calls and not shown_calls:
            raise Unrenderable("tool calls")
        if lacks_text and not calls:
            raise Unrenderable(f"the text of {'an' if role == 'assistant' else 'a'} {role} message")
        notes = {"text beside a tool call left out by the template"} if lacks_text else set()
        return notes | ({"parallel tool calls left out by the template"} if shown_calls < len(calls) else set())

    def _try(self, messages: list[Message], tools: Tools, add_generation_prompt: bool) -> str | None:
        try:
            return self._template.render(messages, tools, add_generation_prompt)
        except Unrenderable:
            return None


def _kind(message: Message) -> tuple[Any, ...]:
    """What decides how a template treats a message, in any form of its tool calls."""
    calls = [type(call["function"]["arguments"]) for call in message["tool_calls"]] if "tool_calls" in message else ()
    return message["role"], message["content"] and True, *calls
