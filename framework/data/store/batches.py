"""Chooses the samples of each step."""

from collections.abc import Collection

import numpy as np

from framework.data.samples import Sample
from framework.data.store.mixtures import Mixture
from framework.data.store.tokenized_samples import TokenizedSamples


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
        self._samples = samples
        self._batch_size = batch_size
        self._seed = seed
        self._shuffle = shuffle
        self._corrupt_steps = corrupt_steps
        self._vocab_size = vocab_size
        self._epoch = -1
        self._order = np.arange(len(samples))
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
            self._epoch = epoch
            self._order = epoch_order(len(self._samples), self._seed, epoch)
        return self._samples[self._order[position]]


def epoch_order(samples: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(samples)
