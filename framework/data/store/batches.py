"""Chooses the samples of each step, and packs them into microbatches."""

import heapq
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from framework.data.samples import IGNORED, Sample
from framework.data.store.mixtures import Mixture
from framework.data.store.tokenized_samples import TokenizedSamples

_DUMMY = Sample(np.zeros(1, np.int64), np.zeros(1, bool))


class Batches:
    """The training batch of each step, a function of its number. Batches run across epoch ends and are always full."""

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
        self._mixture = Mixture(samples.entries, samples.weights, seed, shuffle) if samples.weights else None

    def __getitem__(self, step: int) -> list[Sample]:
        """Returns the samples of a step, counted from 1. In `corrupt_steps`, their supervised tokens are random."""
        positions = range((step - 1) * self._batch_size, step * self._batch_size)
        if self._mixture:
            batch = [self._samples[number] for number in self._mixture.sample_numbers(positions)]
        else:
            batch = [self._at(*divmod(position, len(self._samples))) for position in positions]
        if step in self._corrupt_steps:
            random = np.random.default_rng([self._seed, step, 1])
            for sample in batch:  # A group's members are views of its tokens.
                sample.tokens[sample.mask] = random.integers(self._vocab_size, size=np.count_nonzero(sample.mask))
        return batch

    def _at(self, epoch: int, position: int) -> Sample:
        if self._shuffle and epoch != self._epoch:
            self._epoch, self._order = epoch, epoch_order(len(self._samples), self._seed, epoch)
        return self._samples[self._order[position]]


def epoch_order(samples: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(samples)


@dataclass(frozen=True)
class Packed:
    """The packed microbatches of one step, concatenated without padding."""

    lengths: list[list[int]]
    """The sample lengths of each microbatch: first the microbatches of replica 0, then of replica 1, and so on."""
    tokens: np.ndarray
    targets: np.ndarray
    """The token that each position is to predict, or `IGNORED`."""
    samples: Sequence[Sequence[Sample]] = ()
    """Those of each microbatch. The two of a pair are apart, and a dummy is among them."""

    @property
    def supervised_counts(self) -> list[int]:
        return supervised_counts([length for microbatch in self.lengths for length in microbatch], self.targets)

    @property
    def supervised_tokens(self) -> int:
        return int(np.count_nonzero(self.targets != IGNORED))


def supervised_counts(lengths: Sequence[int], targets: np.ndarray) -> list[int]:
    """The number of targets of each sample. A dummy has none, and is left out."""
    counts = np.add.reduceat(targets != IGNORED, np.cumsum(lengths) - lengths, dtype=np.int64)
    return counts[counts > 0].tolist()


def pack(samples: Sequence[Sample], microbatches: int, replicas: int = 1) -> Packed:
    """Packs samples into `microbatches` microbatches per replica, of about equal length.

    The longest sample left goes to the shortest microbatch. One that would stay empty gets an unsupervised token.
    """
    bins: list[list[Sample]] = [[] for _ in range(microbatches * replicas)]
    shortest = [(0, index) for index in range(len(bins))]
    for sample in sorted(samples, key=lambda sample: -len(sample.tokens)):
        length, index = shortest[0]
        bins[index] += sample.sequences
        heapq.heapreplace(shortest, (length + len(sample.tokens), index))
    bins = [microbatch or [_DUMMY] for replica in range(replicas) for microbatch in bins[replica::replicas]]
    ordered = [sample for microbatch in bins for sample in microbatch]
    targets = [np.append(np.where(each.mask, each.tokens, IGNORED)[1:], IGNORED) for each in ordered]
    return Packed(
        lengths=[[len(sample.tokens) for sample in microbatch] for microbatch in bins],
        tokens=np.concatenate([sample.tokens for sample in ordered], dtype=np.int64),
        targets=np.concatenate(targets, dtype=np.int64),
        samples=bins,
    )


def pack_prompts(replicas: Sequence[Mapping[int, Sequence[int]]]) -> Packed:
    """Packs each replica's prompts, by their numbers, as its one microbatch. The target at an end is that number."""
    bins = [prompts or {IGNORED: _DUMMY.tokens.tolist()} for prompts in replicas]
    ordered = [pair for prompts in bins for pair in prompts.items()]
    return Packed(
        lengths=[list(map(len, prompts.values())) for prompts in bins],
        tokens=np.concatenate([prompt for _, prompt in ordered], dtype=np.int64),
        targets=np.concatenate([[IGNORED] * (len(prompt) - 1) + [n] for n, prompt in ordered], dtype=np.int64),
    )
