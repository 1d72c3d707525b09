"""Applies a tokenizer's chat template, with fixed arguments and on a fixed date."""

import contextlib
import re
from typing import Any

import jinja2

from framework.data.formats.messages import Message
from framework.data.rendering.markers import PLACEHOLDER, Markers
from framework.data.rendering.text_format import TextFormat
from framework.data.sources.records import Unrenderable
from framework.errors import UserError
from framework.model.hf.tokenizer import Tokenizer

Tools = list[Any] | None

_RESERVED = "messages", "tools", "tokenize", "chat_template", "add_generation_prompt"
# `transformers` hands a template no functions, so its clock is replaced by a table of the formats that it asks for.
_FIXED_CLOCK = "{% set strftime_now = formatted_dates.get %}\n"
_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(?:end)?generation\s*([-+]?)%\}")
_BLOCK_EDGE = "\ufdd3"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_PROBE_TOOLS = [{"type": "function", "function": {"name": "f", "description": "f", "parameters": _PARAMETERS}}]


class ChatTemplate:
    """A chat template whose output has aliases in place of its turn markers. See `markers`."""

    def __init__(self, tokenizer: Tokenizer, text_format: TextFormat) -> None:
        self._tokenizer = tokenizer
        self._arguments = dict(text_format.template_args)
        self.source = template_source(tokenizer)
        date = text_format.template_date
        for name in self._arguments:
            if name in _RESERVED or not re.search(rf"\b{re.escape(name)}\b", self.source):
                raise UserError(f"data.template_args.{name} is not an argument that the chat template takes.")
        self._preamble = _FIXED_CLOCK if date else ""
        try:
            if date:
                literals = (text[1:-1] for _, kind, text in jinja2.Environment().lex(self.source) if kind == "string")
                self._arguments["formatted_dates"] = {text: date.strftime(text) for text in literals if "%" in text}
            turns = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
            self._wants_parts = False
            if not self._shows_text():  # A template of a multimodal model may take only lists of content parts.
                self._wants_parts = True
                self._wants_parts = self._shows_text()
            self.markers = Markers(tokenizer, self._probe(turns, True) or self.source)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template is not valid Jinja: {error.message}. Check data.template.") from None
        stops = [tokenizer.eos_token, *tokenizer.convert_ids_to_tokens(list(text_format.stop_tokens))]
        self.stops = [self.markers.unescape(token) for token in stops if token]
        """The tokens at which the model stops generating."""

    def render(self, messages: list[Message], tools: Tools, add_generation_prompt: bool = False) -> str:
        return self.markers.unescape(self._apply(messages, tools, add_generation_prompt))

    def probe(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        """Renders made-up turns, with tools or a system prompt if the template insists. Returns "" if it refuses."""
        return self.markers.unescape(self._probe(messages, add_generation_prompt))

    def generation_blocks(self, messages: list[Message]) -> str | None:
        """Returns the text that the template's `{% generation %}` blocks mark in made-up turns, if it has any."""
        source, blocks = _GENERATION_TAG.subn(rf"{{%\1 if true %}}{_BLOCK_EDGE}{{% endif \2%}}", self.source)
        if not blocks:
            return None
        return self.markers.unescape("".join(self._probe(messages, False, source).split(_BLOCK_EDGE)[1::2]))

    def _shows_text(self) -> bool:
        turns = [{"role": "user", "content": PLACEHOLDER}, {"role": "assistant", "content": PLACEHOLDER}]
        return self._probe(turns, False).count(PLACEHOLDER) >= 2

    def _probe(self, messages: list[Message], add_generation_prompt: bool, source: str | None = None) -> str:
        for system in [], [{"role": "system", "content": "a"}]:
            for tools in None, _PROBE_TOOLS:
                with contextlib.suppress(Unrenderable):
                    return self._apply(system + messages, tools, add_generation_prompt, source)
        return ""

    def _apply(
        self, messages: list[Message], tools: Tools, add_generation_prompt: bool, source: str | None = None
    ) -> str:
        if self._wants_parts:
            messages = [each | {"content": [{"type": "text", "text": each["content"] or ""}]} for each in messages]
        try:
            if self._preamble:
                source = self._preamble + self._tokenizer.get_chat_template(source, tools)
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                chat_template=source,
                **self._arguments,
            )
        except jinja2.TemplateSyntaxError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Unrenderable(f"these turns ({str(error)[:120]})") from None


def template_source(tokenizer: Tokenizer) -> str:
    """The text of the chat template, or of all of them where a tokenizer has several."""
    template = tokenizer.chat_template
    return "\n".join(template.values()) if isinstance(template, dict) else template
