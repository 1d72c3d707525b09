"""Tokenized samples, stored in flat arrays on disk and read through a memory map."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

_INDEX = np.dtype([("start", "<i8"), ("length", "<i4"), ("supervised", "<i4"), ("digest", "<u8")])


class Sample(NamedTuple):
    """The token ids of one training example, with its loss mask."""

    tokens: np.ndarray
    mask: np.ndarray
    """True for the tokens that the model learns to predict."""


@dataclass(frozen=True)
class TokenizedSamples:
    """The samples of one split, read from a cache folder. `index` locates each one in the arrays."""

    folder: Path
    index: np.ndarray

    @classmethod
    def open(cls, folder: Path) -> "TokenizedSamples":
        return cls(folder, np.fromfile(folder / "index.bin", dtype=_INDEX))

    def fingerprint(self) -> str:
        """A hash of every sample's tokens and count of supervised tokens, in order."""
        return hashlib.sha256(self.index["digest"].tobytes() + self.index["supervised"].tobytes()).hexdigest()

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> Sample:
        start, length = int(self.index["start"][number]), int(self.index["length"][number])
        return Sample(*(np.array(array[start : start + length]) for array in self._arrays))

    def __iter__(self) -> Iterator[Sample]:
        return (self[number] for number in range(len(self)))

    def __reduce__(self) -> tuple[type, tuple[Path, np.ndarray]]:
        """Pickles without the memory maps: the leader's process maps the files for itself."""
        return TokenizedSamples, (self.folder, self.index)

    def select(self, chosen: np.ndarray) -> "TokenizedSamples":
        return replace(self, index=self.index[chosen])

    @property
    def lengths(self) -> np.ndarray:
        return self.index["length"]

    @property
    def supervised_tokens(self) -> int:
        return int(self.index["supervised"].sum())

    def count_shared_with(self, other: "TokenizedSamples") -> int:
        return int(np.isin(self.index["digest"], other.index["digest"]).sum())

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.memmap(self.folder / "tokens.bin", "<i4", "r"), np.memmap(self.folder / "mask.bin", bool, "r")


def write_samples(folder: Path, samples: Iterable[Sample]) -> None:
    with (
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "mask.bin").open("wb") as mask,
        (folder / "index.bin").open("wb") as index,
    ):
        start = 0
        for sample in samples:
            data = sample.tokens.astype("<i4").tobytes()
            digest = int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())
            tokens.write(data)
            mask.write(sample.mask.tobytes())
            index.write(np.array((start, len(sample.tokens), np.count_nonzero(sample.mask), digest), _INDEX).tobytes())
            start += len(sample.tokens)
