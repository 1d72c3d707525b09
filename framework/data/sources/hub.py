"""A dataset on the Hugging Face Hub, at one commit."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.data.sources.arrow_reader import arrow_record
from framework.data.sources.entries import Entry
from framework.data.sources.records import Record
from framework.errors import UserError

HUB_ID = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[\w.-]+))?(@(?P<split>.+))?")
_COMMIT = re.compile("[0-9a-f]{40}")


@dataclass(frozen=True)
class HubDataset:
    name: str
    dataset: Any
    entry: Entry
    id: str
    commit: str | None

    def __str__(self) -> str:
        return self.name

    def fingerprint(self) -> str:
        return f"hub {self.commit} {self.dataset._fingerprint}"

    def records(self) -> Iterator[Record]:
        for row, fields in enumerate(self.dataset, start=1):
            yield arrow_record(f"{self.name}, row {row}", fields)


def load_from_hub(entry: Entry, name: str, subset: str | None, split: str, revision: str | None) -> HubDataset:
    import datasets

    at = f" at the revision {revision}" if revision else ""
    try:
        dataset = datasets.load_dataset(name, subset, split=split, revision=revision)
    except Exception as error:  # The library and its HTTP client raise errors of many unrelated types.
        raise UserError(
            f"{entry.setting} is not a file, and did not load as a Hugging Face dataset{at}, written "
            f"ID[:SUBSET][@SPLIT]: {error}"
        ) from None
    # `datasets` keeps each commit's tables in a folder of that name. Offline, it gives the newest that it has.
    folders = (Path(file["filename"]).parent.name for file in dataset.cache_files)
    commit = next(filter(_COMMIT.fullmatch, folders), None)
    if revision and commit and _COMMIT.fullmatch(revision) and commit != revision:
        raise UserError(
            f"{entry.setting} is not available{at}: without the Hub, `datasets` gives the commit {commit}. Connect to "
            f"the Hub, or set data.revision={commit}."
        )
    return HubDataset(f"{name}@{split}", dataset, entry, name, commit)
