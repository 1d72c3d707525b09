r"""Renders a conversation with the chat template, and computes the loss mask of its assistant turns.

To locate a turn, the whole conversation is rendered once more with a placeholder in place of that turn. What
differs is the turn. That needs no generation markers, no prefix that stays a prefix, and no search for the
answer's text:

    ...<|im_start|>assistant\nParis<|im_end|>\n...    as it is
    ...<|im_start|>assistant\n  *  <|im_end|>\n...    with the placeholder
                              ^^^^^                   the span, to which the end-of-turn token is added
"""

import bisect
import os
import re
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
from framework.model.hf.tokenizer import Tokenizer

_RESERVED = "messages", "tools", "tokenize", "add_generation_prompt"
_PROBE = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]


@dataclass
class Rendered:
    """A sample as text, after the chat template and before tokenization."""

    text: str
    spans: list[tuple[int, int]] | None
    """The characters of each supervised turn. `None` for plain text, all of which is supervised."""
    notes: set[str] = field(default_factory=set)
    """Warnings about a record that is still used."""


class Renderer:
    """Applies the chat template to examples, and tokenizes them into samples with a loss mask."""

    def __init__(self, tokenizer: Tokenizer, template_args: Mapping[str, Any]) -> None:
        self._tokenizer, self._template_args = tokenizer, template_args
        for name in template_args:
            if name in _RESERVED or not re.search(rf"\b{re.escape(name)}\b", str(tokenizer.chat_template)):
                raise UserError(f"data.template_args.{name} is not an argument that the chat template takes.")
        try:
            self._apply(_PROBE, **template_args)
            closed, opened = (self._apply(_PROBE, add_generation_prompt=flag) for flag in (False, True))
        except Unrenderable as error:
            raise UserError(
                f"The chat template fails on {error}. Check data.template and data.template_args."
            ) from None
        self._markers = Markers(tokenizer, opened)
        self._header = self._markers.unescape(opened[_common_prefix(closed, opened) :])
        self._checked_shapes: set[tuple[Any, ...]] = set()
        self._text_start = [tokenizer.bos_token_id] * adds_bos(tokenizer)
        self._text_end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def render(self, example: Conversation | str) -> Rendered:
        if isinstance(example, str):
            return Rendered(self._markers.unescape(self._markers.escape(example)), None)
        messages, tools = self._markers.escape(example.messages), self._markers.escape(example.tools)
        text = self._text(messages, tools)
        self._check_nothing_is_lost(messages, tools, text)
        notes = set()
        for message in example.messages:
            if message["content"].strip() not in text:
                notes.add("a turn rewritten by the template")
            if message["role"] == "user" and not message["content"].strip():
                notes.add("an empty user turn")
            if str(message.get("reasoning_content", "")).strip() not in text:
                notes.add("reasoning left out by the template")
        placeholder = {"role": "assistant", "content": PLACEHOLDER}
        stand_ins = (self._text(_replaced(messages, index, placeholder), tools) for index in example.supervised)
        return Rendered(text, [self._span(text, stand_in) for stand_in in stand_ins], notes)

    def encode(self, batch: Sequence[Rendered]) -> list[Sample]:
        encoded = self._markers.encode([rendered.text for rendered in batch])
        return [self._sample(rendered, *pair) for rendered, pair in zip(batch, encoded, strict=True)]

    def end_of_turn(self) -> int | None:
        """Returns the id of the token that ends an assistant turn, if the template has one."""
        ((tokens, mask),) = self.encode([self.render(Conversation(_PROBE[:2], [1]))])
        return next((int(token) for token in tokens[mask][-1:] if token in self._markers.ids), None)

    def _check_nothing_is_lost(self, messages: list[Message], tools: list[Any] | None, text: str) -> None:
        """Raises `Unrenderable` if the text is the same without some part. Each conversation shape is checked once."""
        shape = bool(tools), *((m["role"], bool(m["content"]), "tool_calls" in m) for m in messages)
        if shape in self._checked_shapes:
            return
        if tools and self._text(messages, None) == text:
            raise Unrenderable("tools")
        for index, message in enumerate(messages):
            without_calls = {key: value for key, value in message.items() if key != "tool_calls"}
            if message != without_calls and self._text(_replaced(messages, index, without_calls), tools) == text:
                raise Unrenderable("tool calls")
            other_text = {**message, "content": PLACEHOLDER}
            if message["content"] and self._text(_replaced(messages, index, other_text), tools) == text:
                raise Unrenderable(f"the text of a {message['role']} message")
        self._checked_shapes.add(shape)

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
            # The end-of-turn token closes the span, or follows it with at most white space between.
            last = stop - 1 if stop > first and tokens[stop - 1] in self._markers.ids else stop
            while last < len(tokens) and not rendered.text[slice(*offsets[last])].strip():
                last += 1
            if last < len(tokens) and tokens[last] in self._markers.ids:
                mask[stop : last + 1] = True
            else:
                rendered.notes.add("no end-of-turn token after an answer")
        mask[:1] = False  # Nothing comes before it from which to predict it.
        return Sample(tokens, mask)

    def _text(self, messages: list[Message], tools: list[Any] | None) -> str:
        return self._markers.unescape(self._apply(messages, tools=tools, **self._template_args))

    def _apply(self, messages: list[Message], **arguments: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Unrenderable(f"these turns ({str(error)[:120]})") from None


def _replaced(messages: list[Message], index: int, message: Message) -> list[Message]:
    return [*messages[:index], message, *messages[index + 1 :]]


def _common_prefix(text: str, other: str) -> int:
    return len(other) if text.startswith(other) else len(os.path.commonprefix([text, other]))  # noqa: RUF071
