"""Tokenized samples, stored in flat arrays on disk and read through a memory map."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from framework.data.samples import Prompt, Sample, SampleGroup
from framework.errors import UserError

_INDEX = np.dtype(
    [
        *(("start", "<i8"), ("length", "<i4"), ("supervised", "<i4")),
        *(("digest", "<u8"), ("prompt_digest", "<u8"), ("group", "<i4"), ("entry", "<i4"), ("boundary", "<i4")),
    ]
)


@dataclass(frozen=True)
class TokenizedSamples:
    """The samples of one split, read from a cache folder. `index` locates each one in the arrays."""

    folder: Path
    index: np.ndarray
    weights: tuple[float, ...] = ()
    """In a weighted mixture, the weight of each entry of `data.path`."""

    @classmethod
    def open(cls, folder: Path) -> "TokenizedSamples":
        return cls(folder, np.fromfile(folder / "index.bin", dtype=_INDEX))

    def fingerprint(self) -> str:
        """A hash of each sample's tokens, count of supervised tokens and attributes, and of a mixture's weights."""
        mixture = np.array(self.weights).tobytes() + self.entries.tobytes() if self.weights else b""
        digest = hashlib.sha256(self.index["digest"].tobytes() + self.index["supervised"].tobytes() + mixture)
        for record in self.index["group"] if self._attributes else ():  # A file that has moved is the same data.
            digest.update(json.dumps(json.loads(self._attributes[record]) | {"where": None}).encode())
        return digest.hexdigest()

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> Sample:
        start, length, supervised, digest, _, record, _, boundary = self.index[number].item()
        tokens, mask = (np.array(array[start : start + length]) for array in self._arrays)
        if _digest(tokens.tobytes()) != digest or np.count_nonzero(mask) != supervised:
            raise UserError(
                f"The sample cache {self.folder} was damaged during this run. Resume it, which rebuilds it."
            )
        attributes = json.loads(self._attributes[record]) if self._attributes else {}
        if not boundary:
            return (Prompt if "where" in attributes else Sample)(tokens, mask, **attributes)
        chosen = Sample(tokens[:boundary], mask[:boundary], **attributes)
        rejected = Sample(tokens[boundary:], mask[boundary:], **attributes)
        return SampleGroup(tokens, mask, members=(chosen, rejected))

    def __iter__(self) -> Iterator[Sample]:
        return (self[number] for number in range(len(self)))

    def __reduce__(self) -> tuple[type, tuple[Path, np.ndarray, tuple[float, ...]]]:
        """Pickles without the memory maps: the leader's process maps the files for itself."""
        return TokenizedSamples, (self.folder, self.index, self.weights)

    def select(self, chosen: np.ndarray) -> "TokenizedSamples":
        return replace(self, index=self.index[chosen])

    @property
    def lengths(self) -> np.ndarray:
        return self.index["length"]

    @property
    def entries(self) -> np.ndarray:
        return self.index["entry"]

    @property
    def supervised_tokens(self) -> int:
        return int(self.index["supervised"].sum())

    def largest_token(self) -> int:
        """The highest token id in the cache that these samples are from."""
        return int(self._arrays[0].max())

    def count_duplicates(self) -> int:
        """Counts the samples whose tokens equal an earlier one's."""
        return len(self) - len(np.unique(self.index["digest"]))

    def count_shared_with(self, other: "TokenizedSamples") -> int:
        return int(np.isin(self.index["digest"], other.index["digest"]).sum())

    def count_prompts_shared_with(self, other: "TokenizedSamples") -> int:
        """Counts the samples whose tokens before the first answer also start one of `other`, whatever the answer."""
        return int(np.isin(self.index["prompt_digest"], other.index["prompt_digest"]).sum())

    @cached_property
    def _attributes(self) -> list[bytes]:
        """A line of JSON for each record, or none at all."""
        return (self.folder / "attributes.json").read_bytes().splitlines()

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.memmap(self.folder / "tokens.bin", "<i4", "r"), np.memmap(self.folder / "mask.bin", bool, "r")


def write_samples(folder: Path, records: Iterable[tuple[int, Sequence[Sample], Mapping[str, Any]]]) -> None:
    """Writes each record's samples, which come with the position in `data.path` of its entry, and its attributes."""
    with (
        (folder / "tokens.bin").open("wb") as tokens_file,
        (folder / "mask.bin").open("wb") as mask_file,
        (folder / "index.bin").open("wb") as index_file,
        (folder / "attributes.json").open("w", encoding="ascii") as attributes_file,
    ):
        start = 0
        for number, (entry, samples, attributes) in enumerate(records):
            if attributes:
                attributes_file.write(json.dumps(attributes, default=str) + "\n")
            for sample in samples:
                tokens = sample.tokens
                mask = sample.mask
                boundary = len(sample.sequences[0].tokens) if isinstance(sample, SampleGroup) else 0
                data = tokens.astype("<i4", copy=False).tobytes()
                answer = int(mask.argmax())
                digest = _digest(data)
                prompt_digest = _digest(data[: 4 * answer]) if answer > 1 else digest
                row = start, len(tokens), np.count_nonzero(mask), digest, prompt_digest, number, entry, boundary
                tokens_file.write(data)
                mask_file.write(mask.tobytes())
                index_file.write(np.array(row, _INDEX).tobytes())
                start += len(tokens)


def _digest(tokens: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(tokens, digest_size=8).digest())
