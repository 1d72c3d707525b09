"""Renders a conversation with the chat template, and finds the tokens that the model is to learn.

To locate a turn, the whole conversation is rendered once more with a placeholder in that turn's stead. What
differs is the turn. That needs no generation markers, no prefix that stays a prefix, and no search for the
answer's text.
"""

import bisect
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from framework.data.conversations import Conversation, Message
from framework.data.markers import PLACEHOLDER, Markers
from framework.data.records import Unrenderable
from framework.data.samples import Sample
from framework.data.templates import adds_bos
from framework.errors import UserError
from framework.model.tokenizer import Tokenizer

_PROBE = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]


@dataclass
class Rendered:
    text: str
    spans: list[tuple[int, int]] | None
    """The characters of each supervised turn. `None` for plain text, all of which is supervised."""
    notes: set[str] = field(default_factory=set)
    """What the user should hear about, though the record is used."""


class Renderer:
    def __init__(self, tokenizer: Tokenizer, template_args: Mapping[str, Any]) -> None:
        self._tokenizer, self._template_args = tokenizer, template_args
        try:
            self._apply(_PROBE, **template_args)
            closed, opened = (self._apply(_PROBE, add_generation_prompt=flag) for flag in (False, True))
        except Unrenderable as error:
            raise UserError(
                f"The chat template fails on {error}. Check data.template and data.template_args."
            ) from None
        self._markers = Markers(tokenizer, opened)
        self._header = self._markers.reveal(opened[_common_prefix(closed, opened) :])
        self._text_start = [tokenizer.bos_token_id] * adds_bos(tokenizer)
        self._text_end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def render(self, example: Conversation | str) -> Rendered:
        if isinstance(example, str):
            return Rendered(self._markers.reveal(self._markers.shield(example)), None)
        messages, tools = self._markers.shield(example.messages), self._markers.shield(example.tools)
        text = self._text(messages, tools)

        def with_turn(index: int, message: Message) -> str:
            return self._text([*messages[:index], message, *messages[index + 1 :]], tools)

        if tools and self._text(messages, None) == text:
            raise Unrenderable("tools")
        notes = set()
        for index, (message, original) in enumerate(zip(messages, example.messages, strict=True)):
            if "tool_calls" in message and with_turn(index, _without(message, "tool_calls")) == text:
                raise Unrenderable("tool calls")
            if original["content"].strip() not in text:
                if with_turn(index, {**message, "content": PLACEHOLDER}) == text:
                    raise Unrenderable(f"the text of a {message['role']} message")
                notes.add("a turn rewritten by the template")
            if str(original.get("reasoning_content", "")).strip() not in text:
                notes.add("reasoning left out by the template")
        placeholder = {"role": "assistant", "content": PLACEHOLDER}
        return Rendered(text, [self._span(text, with_turn(i, placeholder)) for i in example.supervised], notes)

    def encode(self, batch: Sequence[Rendered]) -> list[Sample]:
        encoded = self._markers.encode([rendered.text for rendered in batch])
        return [self._sample(rendered, *pair) for rendered, pair in zip(batch, encoded, strict=True)]

    def _span(self, text: str, stand_in: str) -> tuple[int, int]:
        before, found, after = stand_in.partition(PLACEHOLDER)
        if not found:
            raise Unrenderable("the text of an assistant message")
        start = _common_prefix(text, before)
        if start < len(before) and self._header and self._header in before:
            # The template opens the two differently, as with and without reasoning: start at the header.
            start = min(start, before.rindex(self._header) + len(self._header))
        return start, len(text) - _common_prefix(text[start:][::-1], after[::-1])

    def _sample(self, rendered: Rendered, tokens: np.ndarray, offsets: list[tuple[int, int]]) -> Sample:
        if rendered.spans is None:
            tokens = np.concatenate([self._text_start, tokens, self._text_end]).astype(np.int32)
        mask = np.full(len(tokens), rendered.spans is None)
        for start, end in rendered.spans or ():
            first = bisect.bisect_right(offsets, start, key=lambda offset: offset[1])
            stop = bisect.bisect_left(offsets, end, key=lambda offset: offset[0])
            mask[first:stop] = True
            if stop > first and tokens[stop - 1] in self._markers.ids:
                continue
            # The end-of-turn token follows, at most behind white space.
            for index in range(stop, len(tokens)):
                if tokens[index] in self._markers.ids:
                    mask[stop : index + 1] = True
                    break
                if rendered.text[slice(*offsets[index])].strip():
                    rendered.notes.add("no end-of-turn token after an answer")
                    break
            else:
                rendered.notes.add("no end-of-turn token after an answer")
        mask[:1] = False  # Nothing comes before it from which to predict it.
        return Sample(tokens, mask)

    def _text(self, messages: list[Message], tools: list[Any] | None) -> str:
        return self._markers.reveal(self._apply(messages, tools=tools, **self._template_args))

    def _apply(self, messages: list[Message], **arguments: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Unrenderable(f"these turns ({str(error)[:120]})") from None


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}


def _common_prefix(text: str, other: str) -> int:
    return len(other) if text.startswith(other) else len(os.path.commonprefix([text, other]))  # noqa: RUF071
