"""The text that is attacked, the text that the attacker practises on, and how a guess is scored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics

import numpy as np

from framework.data.batches import IGNORED, Packed, pack
from framework.data.samples import Sample
from framework.model.hf.tokenizer import Tokenizer

_WINDOW, _MICROBATCH_TOKENS = 128, 768


def microbatches(samples: Sequence[Sample]) -> list[Packed]:
    count = min(len(samples), math.ceil(sum(len(sample.tokens) for sample in samples) / _MICROBATCH_TOKENS))
    return [pack(samples[start::count], 1) for start in range(count)]


def unrelated_samples(tokenizer: Tokenizer, tokens: int, text: str | None) -> list[Sample]:
    """Half is `text`, by default the language reference that comes with Python. Half is random, to reach more words."""
    random = np.random.default_rng(0)
    prose = np.array(tokenizer(text or " ".join(" ".join(topics.values()).split()), verbose=False)["input_ids"])
    windows = np.array_split(prose, max(1, len(prose) // _WINDOW))
    chosen = [windows[index] for index in random.permutation(len(windows))[: max(1, tokens // 2 // _WINDOW)]]
    odds = 1 / (np.arange(len(tokenizer)) + 100.0)  # A tokenizer numbers the commonest pieces first.
    drawn = random.choice(len(odds), (max(1, tokens // _WINDOW - len(chosen)), _WINDOW), p=odds / odds.sum())
    mixed = [*chosen, *drawn]
    return [Sample(mixed[index], np.ones(len(mixed[index]), bool)) for index in random.permutation(len(mixed))]


@dataclass(frozen=True)
class Truth:
    """At each position of all the microbatches."""

    tokens: np.ndarray
    targets: np.ndarray
    counted: np.ndarray
    """False for the opening that all samples share, such as a system prompt, which would flatter any attack."""
    example: slice

    @classmethod
    def of(cls, packs: Sequence[Packed]) -> "Truth":
        tokens, targets = (
            np.concatenate([getattr(packed, name) for packed in packs]) for name in ("tokens", "targets")
        )
        lengths = [length for packed in packs for length in packed.lengths[0]]
        samples = np.split(tokens, np.cumsum(lengths)[:-1])
        same = (np.stack([sample[: min(lengths)] for sample in samples]) == samples[0][: min(lengths)]).all(axis=0)
        opening = int(same.argmin())  # 0 if they are all alike
        counted = np.concatenate([np.arange(length) >= opening for length in lengths])
        return cls(tokens, targets, counted, slice(opening, lengths[0]))

    def of_text(self, guesses: np.ndarray | None) -> float:
        """The share of all tokens that are guessed. Without guesses, the control: always the most frequent token."""
        return _share(guesses, self.tokens, self.counted)

    def of_answers(self, guesses: np.ndarray | None) -> float:
        """The same for the supervised tokens, each guessed at the position before it."""
        return _share(guesses, self.targets, self.targets != IGNORED)


def _share(guesses: np.ndarray | None, truth: np.ndarray, where: np.ndarray) -> float:
    guessed = np.bincount(truth[where]).argmax() if guesses is None else guesses[where]
    return float(np.mean(guessed == truth[where]))
