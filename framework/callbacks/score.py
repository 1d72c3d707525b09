from __future__ import annotations

import json
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from framework.callbacks.evaluate import validation_interval
from framework.callbacks.prompts import Answered, as_text, ask, cut
from framework.config.components import imported
from framework.config.settings import Count, Text
from framework.errors import UserError
from framework.runs.scoring import Comparison
from framework.system.terminal import print_warning
from framework.trainer.callback import Callback

if TYPE_CHECKING:
    from framework.trainer.trainer import Trainer


@dataclass
class Score(Callback):
    """Generates the answers to validation prompts, and logs their mean score as `val/score`.

    An answer scores 1 if it is the data's, or if the `pattern` takes the same from both. Or a `function` judges.
    """

    pattern: Text | None
    function: Text | None
    every: Count | Literal["auto"] | None
    before: bool
    count: Count | None
    max_tokens: Count
    batch_size: Count

    def __post_init__(self) -> None:
        if self.pattern and self.function:
            raise ValueError("pattern and function both score the answers. Set one of them to null.")
        self._comparison = Comparison(self.pattern)
        self._function = imported(self.function, "callbacks.score.function") if self.function else None
        if self._function and not callable(self._function):
            raise ValueError(f"function={self.function} is not a function.")
        self._initial: str | None = None

    def before_training(self, trainer: Trainer) -> None:
        self._every = self._interval(trainer)
        self._numbers = self._choose_samples(trainer)
        if self.before and trainer.step == 0:
            self._score(trainer)

    def after_step(self, trainer: Trainer) -> None:
        if self._every and trainer.step % self._every == 0:
            self._score(trainer)

    def after_training(self, trainer: Trainer) -> None:
        if "val/score" not in trainer.metrics or trainer.step == trainer.resumed.step:
            self._score(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"initial": self._initial}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._initial = state["initial"]

    def _interval(self, trainer: Trainer) -> int | None:
        """Resolves `every`. Generating is slow, so `auto` scores during training only if a score is monitored."""
        if self.every != "auto":
            return self.every
        callbacks = trainer.config["callbacks"]
        if not any(re.fullmatch(r"val/.*score", str(each.get("monitor"))) for each in callbacks.values()):
            return None
        return validation_interval(callbacks.get("evaluate", {}).get("every") or "auto", trainer)

    def _choose_samples(self, trainer: Trainer) -> list[int]:
        """The numbers of the validation samples to answer. There are none if no answer could be judged."""
        if (samples := trainer.dataset.splits.get("val")) is None:
            if trainer.dataset.splits:
                trainer.results["Score"] = "none, as there is no validation data"
            return []
        numbers = np.unique(np.linspace(0, len(samples), self.count or len(samples), endpoint=False, dtype=int))
        expected = [cut(trainer, samples[number])[1] for number in numbers]
        texts = (trainer.dataset.text_format.restore(as_text(trainer, each)) for each in expected)
        pattern = self._comparison.pattern
        lacking = sum(not pattern.search(text) for text in texts) if pattern else 0
        if lacking == len(expected):
            trainer.results["Score"] = "none, as callbacks.score.pattern is in none of the data's answers"
            return []
        if lacking:
            print_warning(
                f"callbacks.score.pattern is not in {lacking} of the data's answers. Those are compared whole."
            )
        if longer := sum(len(each) > self.max_tokens for each in expected):
            print_warning(
                f"{longer} of the data's answers are longer than callbacks.score.max_tokens={self.max_tokens}."
            )
        return numbers.tolist()

    def _score(self, trainer: Trainer) -> None:
        if not (numbers := self._numbers):
            return
        splits = trainer.dataset.splits
        samples = splits["val"]
        answered = ask(trainer, (samples[number] for number in numbers), self.max_tokens, self.batch_size)
        answered = [Answered(*(trainer.dataset.text_format.restore(text) for text in each)) for each in answered]
        scores = list(map(self._judge, answered))
        for split in (name for name in splits if name.partition("/")[0] == "val"):
            own = [scores[n] for n in np.flatnonzero(np.isin(samples.entries[numbers], splits[split].entries))]
            for name in dict.fromkeys(name for each in own for name in each):
                trainer.metrics[f"{split}/{name}"] = statistics.fmean(each[name] for each in own if name in each)
        rows = (json.dumps(each._asdict() | score) + "\n" for each, score in zip(answered, scores, strict=True))
        trainer.write_file("scores.jsonl", "".join(rows).encode())

        result = _in_words([each["score"] for each in scores])
        if trainer.step == 0:
            self._initial = result
        elif self._initial:
            result += f"; before training, {self._initial}"
        trainer.results["Score"] = result

    def _judge(self, answered: Answered) -> dict[str, float]:
        """The `score` of an answer and, for each named group of the pattern, a `NAME_score`."""
        if self._function:
            score = self._function(**answered._asdict())
            if not isinstance(score, int | float | np.number | np.bool_) or not math.isfinite(score):
                raise UserError(f"callbacks.score.function={self.function} must return a number, not {score!r:.40}.")
            return {"score": float(score)}
        return self._comparison.scores(answered.expected, answered.answer)


def _in_words(scores: Sequence[float]) -> str:
    if set(scores) <= {0, 1}:
        return f"{sum(scores):,.0f} of {len(scores):,} right"
    return f"{statistics.fmean(scores):.4g} over {len(scores):,} answers"
