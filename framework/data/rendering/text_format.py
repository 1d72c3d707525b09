"""How a run turns text into tokens. Its samples and its prompts go through the same."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from framework.config.settings import DataSettings
from framework.data.rendering.chat_template import writes_date
from framework.data.rendering.pseudonyms.pseudonymizer import Pseudonymizer
from framework.model.hf.tokenizer import Tokenizer


@dataclass(frozen=True)
class TextFormat:
    """All that decides a text's tokens, besides the tokenizer's vocabulary. A `Renderer` applies it."""

    template: str | dict[str, str]
    """The chat template, as a tokenizer's `chat_template`."""
    template_args: Mapping[str, Any] = field(default_factory=dict)
    template_date: datetime.date | None = None
    """The date that the template is given, if it asks for one."""
    system: str | None = None
    """The system prompt of a conversation that has none."""
    parse_special_tokens: bool = False
    pseudonymizer: Pseudonymizer | None = None
    """It holds the key."""
    stop_tokens: tuple[int, ...] = ()
    """Those at which the model stops generating, besides the tokenizer's EOS."""

    @classmethod
    def of(
        cls,
        settings: DataSettings,
        tokenizer: Tokenizer,
        stop_tokens: Sequence[int],
        pseudonymizer: Pseudonymizer | None,
    ) -> "TextFormat":
        """The format of these settings, with the chat template that the tokenizer has."""
        date = (settings.template_date or datetime.date.today()) if writes_date(tokenizer) else None
        return cls(
            tokenizer.chat_template,
            settings.template_args,
            date,
            settings.system,
            settings.parse_special_tokens,
            pseudonymizer,
            tuple(stop_tokens),
        )

    def restore(self, text: str) -> str:
        """Undoes the pseudonyms, if there are any. What this returns must stay out of checkpoints."""
        return self.pseudonymizer.restore(text) if self.pseudonymizer else text
