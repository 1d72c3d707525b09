r"""Finds what a model is given for one assistant turn, and what it has to generate.

The prompt is the template's own for the turns before. The completion is what the turn adds to it, through the token
at which generation stops:

    <|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n                     the turns before, and the prompt
    <|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nYo<|im_end|>\n       with the turn
                                                           ^^^^^^^^^^^^         the completion
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from framework.data.formats.messages import Message
from framework.data.rendering.chat_template import ChatTemplate, Tools
from framework.data.rendering.markers import MARKER, PLACEHOLDER, common_prefix, final_marker
from framework.data.rendering.reasoning import Reasoning
from framework.data.sources.records import Unrenderable

_QUESTION = f"{PLACEHOLDER}?{PLACEHOLDER}"
_ANSWER = f"{PLACEHOLDER}!{PLACEHOLDER}"
_USER = {"role": "user", "content": _QUESTION}
_ASSISTANT = {"role": "assistant", "content": _ANSWER}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": "x"}}}
_CALLER = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "x", "name": "f", "tool_call_id": _CALL["id"]}


class Turn(NamedTuple):
    """An assistant turn as it is generated."""

    prompt: str
    completion: str

    @property
    def text(self) -> str:
        return self.prompt + self.completion


class TurnFinder:
    """Splits assistant turns into prompt and completion. It first learns how the template opens and closes one."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.reasoning = Reasoning(template)
        asked, prompt = (template.probe([_USER], flag).partition(_QUESTION)[2] for flag in (False, True))
        opening, _, closing = template.probe([_USER, _ASSISTANT]).partition(_QUESTION)[2].partition(_ANSWER)
        shared = common_prefix(prompt, opening)
        self._opening_length = len(opening)
        self._prefill = prompt[shared:]
        """What only the generation prompt has after the header, such as `<think>`."""
        self._lead = opening[shared:]
        """What only a finished turn has there, such as the name of a channel."""
        self._header = self._lead if asked == prompt and self._lead.strip() else ""
        """The header of a template that has no generation prompt, which its users have to add themselves."""

        to_user = template.probe([_USER, _ASSISTANT, _USER]).partition(_ANSWER)[2]
        called = template.probe([_USER, _CALLER])
        answered = template.probe([_USER, _CALLER, _RESULT])
        self._end_of_turn = _through_stop(closing, to_user, template.stops)
        self._trailer = closing.removeprefix(self._end_of_turn)
        """What follows the last turn without being generated, such as a line break."""
        self._next_headers = {
            "user": _first_marker(to_user.removeprefix(closing)),
            "tool": _first_marker(answered[common_prefix(called, answered) :]),
        }

    @property
    def stop_token(self) -> int | None:
        """The id of the token that ends a plain answer, if the template has one."""
        return final_marker(self._end_of_turn or self._next_headers["user"])

    def agrees_with_generation_blocks(self) -> bool:
        """Whether any `{% generation %}` blocks mark a plain answer's completion, apart from white space."""
        if (marked := self._template.generation_blocks([_USER, _ASSISTANT])) is None:
            return True
        return marked.strip() == (self._lead.removeprefix(self._header) + _ANSWER + self._end_of_turn).strip()

    def find(self, messages: list[Message], tools: Tools, next_role: str, rendered: str | None = None) -> Turn:
        """Returns the last of `messages` as a turn. `rendered` is their text, if the caller has it already."""
        *history, message = messages
        rendered = rendered or self._template.render(messages, tools)
        if history:
            prompt = self._template.render(history, tools, add_generation_prompt=True)
        else:  # `transformers` renders no empty conversation.
            prompt = self._opening(history, tools) + self._prefill
        if self._header:
            prompt = prompt.removesuffix(self._prefill)

        if rendered.startswith(prompt):
            completion = rendered[len(prompt) :]
        else:
            completion = self._realign(messages, tools, prompt, rendered)
        if completion.startswith(self._header):
            prompt += self._header
            completion = completion.removeprefix(self._header)
        return Turn(prompt, self._until_stop(self.reasoning.restore(prompt, completion, message), next_role))

    def _realign(self, messages: list[Message], tools: Tools, prompt: str, rendered: str) -> str:
        """Returns a turn that does not continue its prompt, as the template changed its header or the turns before."""
        *history, message = messages
        opening = self._opening(history, tools)
        prefill = self._prefill if prompt.endswith(self._prefill) else ""
        if rendered.startswith(opening + prefill):
            return rendered[len(opening + prefill) :]
        is_open = self.reasoning.opened_by(prompt)
        if not is_open:  # The prompt has settled what comes before the answer.
            rendered = self._template.render([*history, self.reasoning.without(message)], tools)
        start = common_prefix(rendered, opening)
        if len(opening) - start > self._opening_length:
            raise Unrenderable("a turn that changes the text before it")
        if is_open:
            return self.reasoning.continuing(prompt, rendered[start:])
        return rendered[start:].removeprefix(self._lead if prefill else "")

    def _opening(self, history: list[Message], tools: Tools) -> str:
        """Returns the text before a finished turn that follows `history`, through its header."""
        before, found, _ = self._template.render([*history, _ASSISTANT], tools).partition(_ANSWER)
        if not found:
            raise Unrenderable("the text of an assistant message")
        return before.removesuffix(self._lead)

    def _until_stop(self, completion: str, next_role: str) -> str:
        """Ends a completion with its end-of-turn token or, if it has none, with the next speaker's header."""
        body = completion.removesuffix(self._trailer)
        if self._end_of_turn and final_marker(body.rstrip()) is not None:
            return body.rstrip()
        header = self._next_headers[next_role] or self._next_headers["user"]
        return completion + header if header else body


def _through_stop(closing: str, to_user: str, stops: Collection[str]) -> str:
    """Returns what closes a last answer: through the model's stop if every answer has one, or else its first marker."""
    if not (markers := list(re.finditer(MARKER, closing))):
        return ""
    always = common_prefix(closing, to_user)
    stopping = (marker for marker in markers if marker[0] in stops and marker.end() <= always)
    return closing[: next(stopping, markers[0]).end()]


def _first_marker(text: str) -> str:
    """Returns the start of a text through its first marker, if only white space comes before that."""
    found = re.match(rf"\s*{MARKER}", text)
    return found[0] if found else ""
