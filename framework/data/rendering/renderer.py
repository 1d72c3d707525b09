"""Renders conversations and plain text, and tokenizes them into samples with a loss mask.

Each assistant turn is learned after exactly the prompt that it gets at inference (see `turns`). Turns share a sample
for as long as each prompt continues the turn before. Where the template rewrites that turn, a new sample starts.
"""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from framework.data.formats.conversations import Conversation
from framework.data.formats.messages import Message, tool_call_forms
from framework.data.rendering.chat_template import ChatTemplate, Tools
from framework.data.rendering.long_texts import encode_all
from framework.data.rendering.markers import Encoding, final_marker
from framework.data.rendering.omissions import OmissionCheck
from framework.data.rendering.pseudonyms.vault import Replacement
from framework.data.rendering.templates import adds_bos
from framework.data.rendering.text_format import TextFormat
from framework.data.rendering.turns import Turn, TurnFinder
from framework.data.samples import Sample
from framework.data.sources.records import Unrenderable
from framework.model.hf.tokenizer import Tokenizer

SHORT_CHAT_MESSAGES = 24
"""Up to this many messages, each turn is rendered after all the messages before it."""
_REWRITTEN = "a turn rewritten by the template"


@dataclass
class Passage:
    """One sample as text, after the chat template and before tokenization."""

    text: str
    spans: list[tuple[int, int]] | None
    """The characters of each supervised turn. `None` for plain text, all of which is supervised."""


@dataclass
class Rendered:
    """The passages of one record."""

    passages: list[Passage] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)
    """Warnings about a record that is still used."""
    stop_tokens: set[int] = field(default_factory=set)
    replacements: list[Replacement] = field(default_factory=list)


class Renderer:
    """Turns conversations and texts into training samples, and conversations into prompts for generation.

    It stops rendering a conversation soon after `max_length` tokens.
    """

    def __init__(self, tokenizer: Tokenizer, text_format: TextFormat, max_length: int = sys.maxsize) -> None:
        tokenizer.chat_template = text_format.template
        self.tokenizer = tokenizer
        self.text_format = text_format
        self.max_length = max_length
        self._template = ChatTemplate(tokenizer, text_format)
        self._markers = self._template.markers
        self._turns = TurnFinder(self._template)
        self._omissions = OmissionCheck(self._template)
        stop = self._turns.stop_token if text_format.parse_special_tokens else None
        self._typed_stop = "" if stop is None else tokenizer.convert_ids_to_tokens(stop)
        self._text_start = [tokenizer.bos_token_id] if adds_bos(tokenizer) else []
        self._text_end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def end_of_turn(self) -> int | None:
        """Returns the id of the token that ends an assistant turn, if the template has one."""
        return self._turns.stop_token

    def warnings(self) -> list[str]:
        if self._turns.agrees_with_generation_blocks():
            return []
        return [
            "The chat template's {% generation %} blocks are ignored. They mark other text than the model has to "
            "generate after the generation prompt."
        ]

    def render(
        self, example: Conversation | str, as_prompt: bool = False, related: Sequence[Conversation | str] = ()
    ) -> Rendered:
        """Applies the pseudonyms and the chat template. `as_prompt` gives the prompt for a conversation's next turn.

        `related` are the other examples of the same record, with which it shares its stand-ins.
        """
        typed: set[str] | None = None if self.text_format.parse_special_tokens else set()
        found: list[Replacement] = []
        if self.text_format.pseudonymizer:
            example = self.text_format.pseudonymizer.replace_in(example, found, related)
        if isinstance(example, str):
            rendered = Rendered([Passage(self._markers.unescape(self._markers.escape(example, typed)), None)])
        else:
            rendered = self._render_conversation(example, typed, as_prompt)
            rendered.notes |= example.notes
        if typed:
            rendered.notes.add(
                f"a special token such as {min(typed)} typed into the text, and read as letters. "
                "data.parse_special_tokens=true makes it the token"
            )
        rendered.replacements = found
        return rendered

    def prompt(self, conversation: Conversation) -> list[int]:
        """Returns the tokens after which the model is to answer, as it would have had them in training."""
        conversation.set_default_system(self.text_format.system)
        (sample,) = self.encode([self.render(conversation, as_prompt=True)])
        return sample.tokens.tolist()

    def encode(self, batch: Sequence[Rendered]) -> list[Sample]:
        """Returns a sample for each passage. A conversation over `max_length` may lack its end, but is still over."""
        passages = [passage for rendered in batch for passage in rendered.passages]
        encoded = encode_all(self._markers, (passage.text for passage in passages))
        return [self._sample(passage, parts) for passage, parts in zip(passages, encoded, strict=True)]

    def _render_conversation(self, conversation: Conversation, typed: set[str] | None, as_prompt: bool) -> Rendered:
        """Tries each form of the tool calls. If all fail, it prefers the error that names the part at fault."""
        tools = self._markers.escape(conversation.tools, typed)
        failures = []
        for form, forbidden in tool_call_forms(conversation.messages):
            messages = [self._prepared(message) for message in self._markers.escape(form, typed)]
            whole = None
            try:
                whole = self._template.render(messages, tools, add_generation_prompt=as_prompt)
                if any(text in whole for text in forbidden):
                    continue
                if as_prompt:
                    return Rendered([Passage(whole, [])])
                return self._passages(messages, tools, conversation.supervised, whole)
            except Unrenderable as failure:
                failures.append((whole is None, failure))
        raise min(failures, key=lambda failure: failure[0])[1]

    def _prepared(self, message: Message) -> Message:
        """Puts reasoning where the template reads it. Removes a typed stop token, since the template adds its own."""
        message = self._turns.reasoning.as_template_reads_it(message)
        if self._typed_stop and message["role"] == "assistant":
            text = (message["content"] or "").rstrip()
            if text.endswith(self._typed_stop):
                return message | {"content": text.removesuffix(self._typed_stop)}
        return message

    def _passages(self, messages: list[Message], tools: Tools, supervised: list[int], whole: str) -> Rendered:
        rendered = Rendered()
        passages = rendered.passages
        previous = -1
        next_count = self.max_length
        failure = None
        for index in supervised:
            so_far = passages[-1].text if passages else None
            try:
                turn = self._find_turn(messages, tools, index, previous, so_far, whole)
            except Unrenderable as error:  # such as a greeting, for which the template has no prompt
                rendered.notes.add("a turn that the template has no prompt for, and that is not learned")
                failure = failure or error
                continue
            rendered.notes |= self._omissions.check(messages[: index + 1], tools, previous + 1)
            rendered.notes.update(self._notes(turn, messages[previous + 1 : index + 1]))
            if (stop := final_marker(turn.completion)) is not None:
                rendered.stop_tokens.add(stop)
            spans = [(len(turn.prompt), len(turn.text))]
            if so_far and turn.prompt.startswith(so_far):
                spans[:0] = passages.pop().spans or ()
            passages.append(Passage(turn.text, spans))
            previous = index
            if len(turn.prompt) > next_count:  # Counting tokens only when the text has doubled keeps the cost linear.
                if len(self._enough_of(next(encode_all(self._markers, [turn.prompt]))).ids) >= self.max_length:
                    break
                next_count = 2 * len(turn.prompt)
        if failure and not passages:
            raise failure
        if whole.startswith(passages[-1].text):
            passages[-1].text = whole
        return rendered

    def _find_turn(
        self, messages: list[Message], tools: Tools, index: int, previous: int, so_far: str | None, whole: str
    ) -> Turn:
        """Returns the turn at `index`. `so_far` is the text through the turn at `previous`, `whole` that of all."""
        if index > SHORT_CHAT_MESSAGES and so_far and whole.startswith(so_far):
            # Rendering every prefix of a long chat would be quadratic. So the turn is rendered after the chat's
            # start and the previous turn alone, which counts if it gives the text that the whole chat has here.
            start = messages[: next(n for n, message in enumerate(messages) if message["role"] == "assistant")]
            with contextlib.suppress(Unrenderable):
                before, after = (
                    self._turns.find(start + messages[previous : last + 1], tools, _next_role(messages, last))
                    for last in (previous, index)
                )
                turn = Turn(so_far + after.prompt[len(before.text) :], after.completion)
                if after.prompt.startswith(before.text) and whole.startswith(turn.text):
                    return turn
        is_last = index == len(messages) - 1
        return self._turns.find(messages[: index + 1], tools, _next_role(messages, index), whole if is_last else None)

    def _notes(self, turn: Turn, messages: list[Message]) -> Iterator[str]:
        """Yields warnings about a turn, which is the last of `messages`, and about the messages that lead to it."""
        *others, answer = messages
        if final_marker(turn.completion) is None:
            yield "no end-of-turn token after an answer"
        if self._turns.reasoning.is_in_wrong_form(answer):
            yield "<think> typed into an answer, though the model reasons in another form. Move it to reasoning_content"
        if "reasoning_content" in answer or (answer["content"] or "") not in turn.completion:
            if self._turns.reasoning.of(answer) not in turn.completion:
                yield "reasoning left out by the template"
            if "tool_calls" not in answer and not self._shows(turn.completion, self._turns.reasoning.without(answer)):
                yield _REWRITTEN
        for message in others:
            if message["role"] in ("system", "user") and not self._shows(turn.prompt, message):
                yield _REWRITTEN

    def _shows(self, text: str, message: Message) -> bool:
        content = message["content"].strip()
        return text.rfind(content) >= 0 or text.rfind(self._markers.unescape(content)) >= 0

    def _sample(self, passage: Passage, parts: Iterable[Encoding]) -> Sample:
        if passage.spans is None:
            tokens = self._as_document(np.concatenate([part.ids for part in parts]))
            mask = np.ones(len(tokens), bool)
        else:
            encoding = self._enough_of(parts)
            tokens = encoding.ids
            mask = np.zeros(len(tokens), bool)
            for span in passage.spans:
                mask[encoding.tokens_in(*span)] = True
        mask[:1] = False  # Nothing comes before it from which to predict it.
        return Sample(tokens, mask)

    def _enough_of(self, parts: Iterable[Encoding]) -> Encoding:
        """Joins the parts of a text until they are over `max_length`."""
        taken = []
        count = 0
        for part in parts:
            taken.append(part)
            count += len(part.ids)
            if count > self.max_length:
                break
        if len(taken) == 1:
            return taken[0]
        offsets = [part.offsets(index) for part in taken for index in range(len(part.ids))]
        return Encoding(np.concatenate([part.ids for part in taken]), offsets.__getitem__)

    def _as_document(self, tokens: np.ndarray) -> np.ndarray:
        """Adds BOS and EOS to plain text, unless they were typed into it and parsed."""
        is_parsed = self.text_format.parse_special_tokens
        start = [] if is_parsed and tokens[:1].tolist() == self._text_start else self._text_start
        end = [] if is_parsed and tokens[-1:].tolist() == self._text_end else self._text_end
        return np.concatenate([np.array(start, np.int32), tokens, np.array(end, np.int32)])


def _next_role(messages: list[Message], index: int) -> str:
    """Who speaks after an assistant turn, also where the conversation ends with it."""
    is_answered = any(message["role"] == "tool" for message in messages[index + 1 : index + 2])
    return "tool" if is_answered or "tool_calls" in messages[index] else "user"
