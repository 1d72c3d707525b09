"""Generates answers to the prompts of samples, for the callbacks that show or score them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from framework.data.samples import Prompt, Sample

if TYPE_CHECKING:
    from framework.trainer.trainer import Trainer


class Answered(NamedTuple):
    """A prompt, the data's answer and the model's, as text without special tokens."""

    prompt: str
    expected: str
    answer: str


def ask(trainer: Trainer, samples: Iterable[Sample], max_tokens: int, batch_size: int = 32) -> list[Answered]:
    """Generates greedily. With pseudonyms, the result has the stand-ins that the model sees and writes."""
    prompts, expected = zip(*(cut(trainer, sample) for sample in samples), strict=True)
    answers = trainer.generate(prompts, max_tokens, batch_size=batch_size)
    triples = zip(prompts, expected, answers, strict=True)
    return [Answered(*(as_text(trainer, tokens) for tokens in triple)) for triple in triples]


def as_text(trainer: Trainer, tokens: list[int]) -> str:
    return trainer.tokenizer.decode(tokens, skip_special_tokens=True).strip()


def cut(trainer: Trainer, sample: Sample) -> tuple[list[int], list[int]]:
    """Splits a sample, or the chosen one of a pair, into its prompt and its first answer. Plain text is halved."""
    if isinstance(sample, Prompt):
        return sample.tokens.tolist(), trainer.tokenizer.encode(sample.expected or "", add_special_tokens=False)
    tokens = sample.sequences[0].tokens
    mask = sample.sequences[0].mask
    start = len(tokens) // 2 if mask[1:].all() else int(mask[1:].argmax()) + 1
    end = start + [*mask[start:], False].index(False)
    return tokens[:start].tolist(), tokens[start:end].tolist()
