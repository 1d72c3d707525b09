"""Which samples a step trains on, and how they are packed into microbatches."""

import heapq
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from framework.data.samples import Sample, TokenizedSamples

IGNORED = -100
_DUMMY = Sample(np.zeros(1, np.int64), np.zeros(1, bool))


class Batches:
    """A step's samples are a function of its number. Steps run across the ends of epochs, and are full."""

    def __init__(
        self,
        samples: TokenizedSamples,
        batch_size: int,
        seed: int,
        shuffle: bool,
        corrupt_steps: Collection[int],
        vocab_size: int,
    ) -> None:
        self._samples, self._batch_size, self._seed, self._shuffle = samples, batch_size, seed, shuffle
        self._corrupt_steps, self._vocab_size = corrupt_steps, vocab_size
        self._epoch, self._order = -1, np.arange(len(samples))

    def __getitem__(self, step: int) -> list[Sample]:
        """The first step is 1."""
        positions = range((step - 1) * self._batch_size, step * self._batch_size)
        batch = [self._at(*divmod(position, len(self._samples))) for position in positions]
        if step in self._corrupt_steps:
            random = np.random.default_rng([self._seed, step, 1])
            for tokens, mask in batch:
                tokens[mask] = random.integers(self._vocab_size, size=np.count_nonzero(mask))
        return batch

    def _at(self, epoch: int, position: int) -> Sample:
        if self._shuffle and epoch != self._epoch:
            self._epoch, self._order = epoch, epoch_order(len(self._samples), self._seed, epoch)
        return self._samples[self._order[position]]


def epoch_order(samples: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(samples)


@dataclass(frozen=True)
class Packed:
    """Microbatches, end to end and without padding."""

    lengths: list[list[int]]
    """Of the samples in each microbatch: first those of replica 0, then those of replica 1, and so on."""
    tokens: np.ndarray
    targets: np.ndarray
    """The token that each position is to predict, or `IGNORED`."""

    @property
    def supervised_tokens(self) -> int:
        return int(np.count_nonzero(self.targets != IGNORED))


def pack(samples: Sequence[Sample], microbatches: int, replicas: int = 1) -> Packed:
    """Deals the longest sample left to the shortest microbatch, which makes them about equally long.

    Each replica gets so many `microbatches`. One that would stay empty gets a token that is not supervised.
    """
    dealt: list[list[Sample]] = [[] for _ in range(microbatches * replicas)]
    shortest = [(0, index) for index in range(len(dealt))]
    for sample in sorted(samples, key=lambda sample: -len(sample.tokens)):
        length, index = shortest[0]
        dealt[index].append(sample)
        heapq.heapreplace(shortest, (length + len(sample.tokens), index))
    dealt = [microbatch or [_DUMMY] for replica in range(replicas) for microbatch in dealt[replica::replicas]]
    ordered = [sample for microbatch in dealt for sample in microbatch]
    targets = [np.append(np.where(mask, tokens, IGNORED)[1:], IGNORED) for tokens, mask in ordered]
    return Packed(
        lengths=[[len(sample.tokens) for sample in microbatch] for microbatch in dealt],
        tokens=np.concatenate([sample.tokens for sample in ordered], dtype=np.int64),
        targets=np.concatenate(targets, dtype=np.int64),
    )


def pack_prompts(prompts: Sequence[Sequence[int]], replicas: int) -> Packed:
    """In their order, as the one microbatch of every replica. A target marks each one's last position."""
    targets = [target for prompt in prompts for target in [IGNORED] * (len(prompt) - 1) + [0]]
    tokens, lengths = [token for prompt in prompts for token in prompt], list(map(len, prompts))
    return Packed([lengths] * replicas, np.array(tokens * replicas, np.int64), np.array(targets * replicas, np.int64))
