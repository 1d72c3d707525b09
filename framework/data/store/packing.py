"""Packs samples into microbatches, end to end and without padding."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from framework.data.samples import IGNORED, Sample

_DUMMY = Sample(np.zeros(1, np.int64), np.zeros(1, bool))
"""Fills a microbatch that would be empty. It has no supervised token."""


@dataclass(frozen=True)
class Packed:
    """The microbatches of one step, concatenated. The members of a group count as samples of their own."""

    lengths: list[list[int]]
    """The sample lengths of each microbatch: first the microbatches of replica 0, then of replica 1, and so on."""
    tokens: np.ndarray
    targets: np.ndarray
    """The token that each position is to predict, or `IGNORED`."""
    group_ids: np.ndarray | None = None
    """For each sample, the index of its group among those that were packed. A dummy has -1."""
    sample_fields: Mapping[str, np.ndarray] = field(default_factory=dict)
    token_fields: Mapping[str, np.ndarray] = field(default_factory=dict)
    """For each position, the value of the token that it is to predict."""

    @property
    def sample_lengths(self) -> list[int]:
        return [length for microbatch in self.lengths for length in microbatch]

    @property
    def supervised_counts(self) -> list[int]:
        return supervised_counts(self.sample_lengths, self.targets)

    @property
    def supervised_tokens(self) -> int:
        return int(np.count_nonzero(self.targets != IGNORED))

    def by_sample(self, values: np.ndarray) -> list[np.ndarray]:
        """Splits a value for each supervised token by sample, in the order in which the samples were given."""
        assert self.group_ids is not None
        parts = np.split(values, count_targets(self.sample_lengths, self.targets).cumsum()[:-1])
        return [parts[index] for index in np.argsort(self.group_ids, kind="stable") if self.group_ids[index] >= 0]


def count_targets(lengths: Sequence[int], targets: np.ndarray) -> np.ndarray:
    """The number of targets of each sample."""
    return np.add.reduceat(targets != IGNORED, np.cumsum(lengths) - lengths, dtype=np.int64)


def supervised_counts(lengths: Sequence[int], targets: np.ndarray) -> list[int]:
    """The number of targets of each sample that has any."""
    counts = count_targets(lengths, targets)
    return counts[counts > 0].tolist()


def pack(samples: Sequence[Sample], microbatches: int, replicas: int = 1) -> Packed:
    """Packs samples into `microbatches` microbatches per replica, of about equal length. A group stays together.

    The longest sample left goes to the shortest microbatch.
    """
    bins: list[list[tuple[int, Sample]]] = [[] for _ in range(microbatches * replicas)]
    shortest = [(0, index) for index in range(len(bins))]
    for group_id, group in sorted(enumerate(samples), key=lambda pair: -len(pair[1].tokens)):
        length, index = shortest[0]
        bins[index] += [(group_id, member) for member in group.sequences]
        heapq.heapreplace(shortest, (length + len(group.tokens), index))
    bins = [microbatch or [(-1, _DUMMY)] for replica in range(replicas) for microbatch in bins[replica::replicas]]
    ordered = [sample for microbatch in bins for _, sample in microbatch]
    targets = [np.append(np.where(each.mask, each.tokens, IGNORED)[1:], IGNORED) for each in ordered]
    sample_fields, token_fields = _pack_fields(ordered)
    return Packed(
        lengths=[[len(sample.tokens) for _, sample in microbatch] for microbatch in bins],
        tokens=np.concatenate([sample.tokens for sample in ordered], dtype=np.int64),
        targets=np.concatenate(targets, dtype=np.int64),
        group_ids=np.array([group_id for microbatch in bins for group_id, _ in microbatch], np.int64),
        sample_fields=sample_fields,
        token_fields=token_fields,
    )


def _pack_fields(samples: Sequence[Sample]) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Returns the fields with a value for each sample, and those with one for each token. A dummy's are 0."""
    given = [sample for sample in samples if sample is not _DUMMY]
    is_per_token = {name: np.ndim(value) > 0 for sample in given for name, value in sample.fields.items()}
    sample_fields = {}
    token_fields = {}
    for name, per_token in is_per_token.items():
        for sample in given:
            if name not in sample.fields or np.shape(sample.fields[name]) != (sample.tokens.shape if per_token else ()):
                expected = "a number for each of its tokens" if per_token else "one number"
                raise ValueError(f"Every sample must have the field {name!r}, with {expected}.")
        if per_token:
            arrays = [np.asarray(sample.fields.get(name, [0.0])) for sample in samples]
            token_fields[name] = np.concatenate([np.append(array[1:], 0) for array in arrays], dtype=np.float64)
        else:
            sample_fields[name] = np.array([sample.fields.get(name, 0.0) for sample in samples], np.float64)
    return sample_fields, token_fields


def pack_prompts(replicas: Sequence[Mapping[int, Sequence[int]]]) -> Packed:
    """Packs each replica's prompts, by their numbers, as its one microbatch. The target at an end is that number."""
    bins = [prompts or {IGNORED: _DUMMY.tokens.tolist()} for prompts in replicas]
    ordered = [pair for prompts in bins for pair in prompts.items()]
    return Packed(
        lengths=[list(map(len, prompts.values())) for prompts in bins],
        tokens=np.concatenate([prompt for _, prompt in ordered], dtype=np.int64),
        targets=np.concatenate([[IGNORED] * (len(prompt) - 1) + [n] for n, prompt in ordered], dtype=np.int64),
    )
