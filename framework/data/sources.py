"""Resolves `data.path`, `data.val_path` and `data.test_path` to files or Hugging Face datasets."""

import glob
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from framework.data.readers import format_of, read_file
from framework.data.records import Record
from framework.errors import UserError
from framework.settings import DataSettings

BUNDLED = "bundled:"
_BUNDLED_FOLDER = Path(__file__).parent / "bundled"
_HUB_ID = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[\w.-]+))?(@(?P<split>.+))?")
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.md|\.txt)?|dataset_infos?\.json|_SUCCESS", re.IGNORECASE)
_KEYS = {"train": "path", "val": "val_path", "test": "test_path"}
_HUB_SPLITS = {"train": "train", "val": "validation", "test": "test"}


class Source(Protocol):
    """Where records come from: a `File` or a `HubDataset`."""

    def fingerprint(self) -> str:
        """A cache key that changes whenever the records do."""

    def records(self, settings: DataSettings) -> Iterator[Record]: ...


@dataclass(frozen=True)
class File:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def fingerprint(self) -> str:
        try:
            with self.path.open("rb") as file:
                return f"{format_of(self.path)} {hashlib.file_digest(file, 'sha256').hexdigest()}"
        except OSError as error:
            raise UserError(f"{self.path} cannot be read: {error.strerror}.") from None

    def records(self, settings: DataSettings) -> Iterator[Record]:
        return read_file(self.path, settings)


@dataclass(frozen=True)
class HubDataset:
    name: str
    dataset: Any

    def __str__(self) -> str:
        return self.name

    def fingerprint(self) -> str:
        return f"hub {self.dataset._fingerprint}"

    def records(self, settings: DataSettings) -> Iterator[Record]:
        return (Record(f"{self.name}, row {row}", fields) for row, fields in enumerate(self.dataset, start=1))


def find_sources(settings: DataSettings) -> dict[str, list[Source]]:
    """Returns the sources of the `train` split and, where there are any, of `val` and `test`."""
    splits = {}
    for split, key in _KEYS.items():
        value = getattr(settings, key)
        if value == "auto" and split != "train":
            bundled = isinstance(settings.path, str) and settings.path.startswith(BUNDLED)
            value = settings.path if bundled and not (split == "val" and settings.val_fraction) else None
        if value == []:
            raise UserError(f"data.{key} is an empty list. Name at least one file.")
        if value is not None:
            names = [value] if isinstance(value, str) else value
            splits[split] = [source for name in names for source in _find(name, split, f"data.{key}={name}")]
    if settings.val_fraction and "val" in splits:
        raise UserError(
            f"data.val_fraction={settings.val_fraction} and data.val_path={settings.val_path} both give "
            "validation data. Set only one."
        )
    return splits


def _find(name: str, split: str, setting: str) -> list[Source]:
    if name.startswith(BUNDLED):
        tasks = sorted(folder.name for folder in _BUNDLED_FOLDER.iterdir())
        if (task := name.removeprefix(BUNDLED)) not in tasks:
            raise UserError(f"{setting} is not a bundled task. There are: {', '.join(BUNDLED + t for t in tasks)}.")
        return [File(_BUNDLED_FOLDER / task / f"{split}.jsonl")]

    path = Path(name).expanduser()
    if path.is_dir():
        return _in_folder(path, setting)
    if path.exists():
        return [File(path)]
    matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207 (Path.glob needs a root)
    if files := [match for match in matches if match.is_file()]:
        return [File(file) for file in files]
    if (hub := _HUB_ID.fullmatch(name)) and not format_of(path) and not path.parent.is_dir():
        return [_from_hub(hub["id"], hub["subset"], hub["split"] or _HUB_SPLITS[split], setting)]
    raise UserError(f"{setting}: there is no such file. A relative path starts from {Path.cwd()}.")


def _in_folder(folder: Path, setting: str) -> list[Source]:
    """Lists the data files under a folder, skipping hidden files and notes such as a README."""
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file()
        and not any(name.startswith(".") for name in file.relative_to(folder).parts)
        and not _NOT_DATA.fullmatch(file.name)
    ]
    # Among records, plain text is more likely a note than data.
    usable = ({format_of(file) for file in files} - {"text", None}) or {"text"}
    if strays := [file for file in files if format_of(file) not in usable]:
        raise UserError(
            f"{setting} holds {strays[0].name}, which does not look like data. Choose the files with a pattern, "
            f"such as '{folder}/*.jsonl', or with a list."
        )
    if not files:
        raise UserError(f"{setting} is a folder without data files.")
    return [File(file) for file in files]


def _from_hub(name: str, subset: str | None, split: str, setting: str) -> HubDataset:
    try:
        import datasets
    except ImportError:
        raise UserError(f"{setting} is not a file. For a Hugging Face dataset, run: pip install datasets") from None
    try:
        return HubDataset(f"{name}@{split}", datasets.load_dataset(name, subset, split=split))
    except Exception as error:  # The library and its HTTP client raise errors of many unrelated types.
        raise UserError(
            f"{setting} is not a file, and did not load as a Hugging Face dataset, written ID[:SUBSET][@SPLIT]: {error}"
        ) from None
