"""How a run turns text into tokens. It is the same for training samples and for prompts."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from framework.data.rendering.pseudonyms.pseudonymizer import Pseudonymizer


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
    """It holds the secret key."""
    stop_tokens: tuple[int, ...] = ()
    """The tokens at which the model stops generating, besides the tokenizer's EOS."""

    def restore(self, text: str) -> str:
        """Undoes the pseudonyms, if there are any. What this returns must stay out of checkpoints."""
        return self.pseudonymizer.restore(text) if self.pseudonymizer else text
