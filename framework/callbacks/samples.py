from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from framework.callbacks.prompts import Answered, ask
from framework.config.settings import Count
from framework.runs.folder import SAMPLES
from framework.system.terminal import console, printable
from framework.trainer.callback import Callback

if TYPE_CHECKING:
    from framework.trainer.trainer import Trainer


@dataclass
class Samples(Callback):
    """Shows the greedy answers to the first validation prompts, before and after training."""

    count: Count
    max_tokens: Count

    def __post_init__(self) -> None:
        self._before: dict[str, str] = {}

    def before_training(self, trainer: Trainer) -> None:
        if trainer.step == 0 and trainer.dataset.splits:
            self._before = {prompt: answer for prompt, _, answer in self._ask(trainer)}

    def after_training(self, trainer: Trainer) -> None:
        if not trainer.dataset.splits:
            return
        rows = []
        for prompt, expected, answer in self._ask(trainer):
            texts = {"prompt": prompt, "expected": expected, "before": self._before.get(prompt), "after": answer}
            rows.append({key: text and trainer.dataset.text_format.restore(text) for key, text in texts.items()})
        trainer.write_file(SAMPLES, json.dumps(rows, indent=2).encode() + b"\n")
        for row in rows:
            console().print()
            for heading, text in row.items():
                if text is not None:
                    console().print(printable(f"{heading:<9} {text}").replace("\n", "\n" + " " * 10))

    def state_dict(self) -> dict[str, Any]:
        return {"before": self._before}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._before = state["before"]

    def _ask(self, trainer: Trainer) -> list[Answered]:
        """Answers the first validation prompts, or the first training prompts if there is no validation data."""
        samples = trainer.dataset.splits.get("val") or trainer.dataset.splits["train"]
        return ask(trainer, (samples[number] for number in range(min(self.count, len(samples)))), self.max_tokens)
