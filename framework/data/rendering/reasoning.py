"""Keeps a turn's reasoning in its target, where a chat template that was written for inference strips it."""

import re

from framework.data.formats.messages import Message
from framework.data.formats.parts import REASONING_KEYS
from framework.data.rendering.chat_template import ChatTemplate
from framework.data.rendering.markers import PLACEHOLDER

_TAG = re.compile(r"</?((?:\w+:)?think(?:ing)?)>")


class Reasoning:
    """The reasoning block of a template's model, such as `<think>…</think>`."""

    def __init__(self, template: ChatTemplate) -> None:
        named = _TAG.search(template.source)
        self._is_known = bool(named)
        self._unescape = template.markers.unescape
        tag = named[1] if named else "think"
        self._open = self._unescape(f"<{tag}>")
        self._close = self._unescape(f"</{tag}>")
        typed = {"role": "assistant", "content": f"<{tag}>a</{tag}>a"}
        answer = template.probe([{"role": "user", "content": PLACEHOLDER}, typed]).partition(PLACEHOLDER)[2]
        self._needs_own_key = answer.count(self._close) > 1
        keyed = {"role": "assistant", "content": "a"} | dict.fromkeys(REASONING_KEYS, PLACEHOLDER)
        self._has_other_form = not named and PLACEHOLDER in template.probe([{"role": "user", "content": "a"}, keyed])

    def is_in_wrong_form(self, message: Message) -> bool:
        """Whether a block is typed into a message for a model that reasons in another form, such as on a channel."""
        return self._has_other_form and self._close in (message["content"] or "")

    def as_template_reads_it(self, message: Message) -> Message:
        """Moves typed reasoning to its own key, if the template would otherwise write an empty block before it."""
        if not self._needs_own_key or message["role"] != "assistant" or self._close not in (message["content"] or ""):
            return message
        return self.without(message) | dict.fromkeys(REASONING_KEYS, self._as_given(message))

    def of(self, message: Message) -> str:
        """Returns a message's reasoning as it stands in rendered text."""
        return self._unescape(self._as_given(message))

    def without(self, message: Message) -> Message:
        _, is_closed, answer = (message["content"] or "").rpartition(self._close)
        rest = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        return rest | {"content": answer.lstrip()} if is_closed else rest

    def opened_by(self, prompt: str) -> str:
        """Returns the opening tag with which a prompt ends, and the white space after it, or else ""."""
        return prompt[prompt.rindex(self._open) :] if prompt.rstrip().endswith(self._open) else ""

    def restore(self, prompt: str, completion: str, message: Message) -> str:
        """Puts stripped reasoning back, unless the model has no such block or the prompt has closed it."""
        if not self._is_known or prompt.rstrip().endswith(self._close):
            return completion
        stripped = self.of(message) not in completion.rpartition(self._close)[0]
        return self.continuing(prompt, self._block(message) + self._answer(completion)) if stripped else completion

    def continuing(self, prompt: str, turn: str) -> str:
        """Fits a turn to a prompt that may have opened the block: it then closes it, and does not open it again."""
        if not (opened := self.opened_by(prompt)):
            return turn
        if self._close not in turn:
            turn = f"{self._open}\n\n{self._close}\n\n{turn.lstrip()}"
        if turn.startswith(opened):
            return turn.removeprefix(opened)
        return turn.lstrip().removeprefix(self._open).lstrip()

    def _as_given(self, message: Message) -> str:
        """Returns a message's reasoning, from its own key or from a block typed into its content."""
        typed, is_closed, _ = (message["content"] or "").partition(self._close)
        return (message.get("reasoning_content") or (typed.rpartition(self._open)[2] if is_closed else "")).strip()

    def _block(self, message: Message) -> str:
        if "reasoning_content" in message:
            return f"{self._open}\n{self.of(message)}\n{self._close}\n\n"
        content = self._unescape(message["content"])
        return content.removesuffix(self._answer(content))

    def _answer(self, text: str) -> str:
        return text.rpartition(self._close)[2].lstrip()
