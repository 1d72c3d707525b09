"""Resolves `data.path`, `data.val_path` and `data.test_path` to files or Hugging Face datasets."""

import glob
import hashlib
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from framework.config.settings import DataSettings
from framework.data.sources.columns import split_of
from framework.data.sources.entries import PATH_KEYS, Entry, read_entries, without_splits
from framework.data.sources.folders import files_by_split
from framework.data.sources.hub import HUB_ID, HubDataset, load_from_hub
from framework.data.sources.readers import file_type, read_file, without_sheet
from framework.data.sources.records import Record
from framework.errors import UserError
from framework.runs.schemas import revision_key

BUNDLED = "bundled:"
_BUNDLED_FOLDER = Path(__file__).parents[1] / "bundled"
_HUB_SPLITS = {"train": "train", "val": "validation", "test": "test"}


@dataclass(frozen=True)
class File:
    path: Path
    entry: Entry
    warning: str | None = None
    """A warning about how the file was chosen."""

    def __str__(self) -> str:
        is_bundled = self.path.is_relative_to(_BUNDLED_FOLDER)
        return f"{BUNDLED}{self.path.relative_to(_BUNDLED_FOLDER)}" if is_bundled else str(self.path)

    def fingerprint(self) -> str:
        path, sheet = without_sheet(self.path)
        try:
            with path.open("rb") as file:
                return f"{file_type(path)} {hashlib.file_digest(file, 'sha256').hexdigest()}{sheet or ''}"
        except OSError as error:
            raise UserError(f"{self.path} cannot be read: {error.strerror}.") from None

    def records(self) -> Iterator[Record]:
        return read_file(self.path, self.entry.encoding, self.entry.columns, self.entry.filter)


Source = File | HubDataset
"""Where records come from. Its `fingerprint` changes whenever they do."""


def find_sources(settings: DataSettings, revisions: Mapping[str, str] | None = None) -> dict[str, list[Source]]:
    """Returns the sources of the `train` split and, where there are any, of `val` and `test`.

    `revisions` are the `hub_revisions` of an earlier start. A Hub dataset keeps that commit.
    """
    splits = {}
    for split, key in PATH_KEYS.items():
        value = getattr(settings, key)
        if value == "auto" and split != "train":
            sources = [] if split == "val" and settings.val_fraction else _held_out_files(settings, split)
        else:
            entries = [] if value is None else read_entries(settings, split, value)
            sources = [source for entry in entries for source in _find(entry, split, revisions or {})]
        if sources:
            splits[split] = sources
    _check(settings, splits)
    return splits


def hub_revisions(sources: Mapping[str, Sequence[Source]]) -> dict[str, str]:
    """Returns the commit of each Hub dataset among `sources`, by its `revision_key`."""
    datasets = [source for split in sources.values() for source in split if isinstance(source, HubDataset)]
    return {revision_key("datasets", each.id, each.entry.revision): each.commit for each in datasets if each.commit}


def _check(settings: DataSettings, splits: Mapping[str, Sequence[Source]]) -> None:
    """Refuses settings that contradict each other, or that would have no effect."""
    sources = [source for split in splits.values() for source in split]
    if settings.val_fraction and "val" in splits:
        raise UserError(
            f"data.val_fraction={settings.val_fraction} and data.val_path={settings.val_path} both give "
            "validation data. Set only one."
        )
    if settings.revision and not any(isinstance(source, HubDataset) for source in sources):
        raise UserError(f"data.revision={settings.revision} is for a Hub dataset, and this run has none. Remove it.")
    if any(source.entry.columns.score for source in sources) != (settings.min_score is not None):
        raise UserError("data.columns.score and data.min_score work only together. Set both, or neither.")


def _held_out_files(settings: DataSettings, split: str) -> list[Source]:
    """Returns the `val` or `test` files of the bundled task, or of the folders, that `data.path` names."""
    sources: list[Source] = []
    for entry in read_entries(settings, "train", settings.path):
        own = replace(entry, name=None, weight=None, max_samples=None, is_held_out=True)
        own = replace(own, filter=without_splits(entry.filter))
        folder = _folder_of(entry)
        if isinstance(settings.path, str) and entry.path.startswith(BUNDLED):
            sources += _find(own, split, {})
        elif folder and not folder.split:
            splits = files_by_split(folder.path, folder.subset, entry.setting)
            sources += [File(file, own) for name in _splits_for(split, splits) for file in splits[name]]
    return sources


def _find(entry: Entry, split: str, revisions: Mapping[str, str]) -> list[Source]:
    name = entry.path
    if not name:
        raise UserError(f"{entry.setting} is empty. Name a file.")
    if name.startswith(BUNDLED):
        tasks = sorted(folder.name for folder in _BUNDLED_FOLDER.iterdir())
        if (task := name.removeprefix(BUNDLED)) not in tasks:
            known = ", ".join(BUNDLED + task for task in tasks)
            raise UserError(f"{entry.setting} is not a bundled task. There are: {known}.")
        return [File(_BUNDLED_FOLDER / task / f"{split}.jsonl", entry)]

    path = Path(name).expanduser()
    if folder := _folder_of(entry):
        return _in_folder(entry, split, folder)
    if without_sheet(path)[0].exists():
        return [File(path, entry)]
    matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207 (Path.glob needs a root)
    if files := [match for match in matches if match.is_file()]:
        root = os.path.commonpath([file.parent for file in files])
        held = [file for file in files if split == "train" and split_of(str(file.relative_to(root))) in ("val", "test")]
        warning = f"{entry.setting} also matches {first_names(held)}, which is trained on despite its name."
        return [File(file, entry, warning if 0 < len(held) < len(files) else None) for file in files]
    hub = HUB_ID.fullmatch(name)
    if hub and not file_type(path) and not path.parent.is_dir():
        revision = revisions.get(revision_key("datasets", hub["id"], entry.revision), entry.revision)
        return [load_from_hub(entry, hub["id"], hub["subset"], hub["split"] or _HUB_SPLITS[split], revision)]
    raise UserError(f"{entry.setting}: there is no such file. A relative path starts from {Path.cwd()}.")


class _Folder(NamedTuple):
    path: Path
    subset: str | None
    split: str | None


def _folder_of(entry: Entry) -> _Folder | None:
    """Parses a path as FOLDER[:SUBSET][@SPLIT]. Returns `None` if there is no such folder."""
    if Path(entry.path).expanduser().is_dir():
        return _Folder(Path(entry.path).expanduser(), None, None)
    match = re.fullmatch(r"(.+?)(?::([\w.-]+))?(?:@([\w.]+))?", entry.path)
    if match and Path(match[1]).expanduser().is_dir():
        return _Folder(Path(match[1]).expanduser(), match[2], match[3])
    return None


def _in_folder(entry: Entry, split: str, folder: _Folder) -> list[Source]:
    """Returns a split's files. For validation or test, a folder's only split or its other held-out split will do."""
    splits = files_by_split(folder.path, folder.subset, entry.setting)
    names = [folder.split] if folder.split else _splits_for(split, splits)
    if not names and split != "train":
        names = list(splits) if len(splits) == 1 else _splits_for("test" if split == "val" else "val", splits)
    if len(names) != 1 or names[0] not in splits:
        raise UserError(
            f"{entry.setting} has the splits {', '.join(splits)}, as `datasets` reads it. Name one, as in "
            f"{entry.path.partition('@')[0]}@SPLIT, or name the files."
        )
    taken = set(splits[names[0]])
    visible = sorted(folder.path.rglob("[!.]*"))
    others = [file for file in visible if file_type(file) not in (None, "text") and file not in taken]
    warning = f"Not in the split {names[0]}, and so not trained on: {first_names(others)}." if others else None
    return [File(file, entry, warning) for file in splits[names[0]]]


def _splits_for(split: str, names: Collection[str]) -> list[str]:
    """The split with the usual name, or else those with names such as `train_sft`."""
    return [_HUB_SPLITS[split]] if _HUB_SPLITS[split] in names else [name for name in names if split_of(name) == split]


def first_names(files: Sequence[Path | str], most: int | None = 4) -> str:
    """Lists the first files, and says how many more there are."""
    shown = [str(file) for file in files[:most]]
    return ", ".join(shown) + (f" and {len(files) - len(shown):,} more" if len(files) > len(shown) else "")
