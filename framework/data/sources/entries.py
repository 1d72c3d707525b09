"""Reads `data.path`, `data.val_path` and `data.test_path` as lists of entries, each with settings of its own."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from framework.config.components import checked, unknown_key
from framework.config.settings import Columns, DataEntry, DataSettings, flatten
from framework.data.sources.columns import is_split_name, split_of
from framework.errors import UserError

PATH_KEYS = {"train": "path", "val": "val_path", "test": "test_path"}


@dataclass(frozen=True)
class Entry(DataEntry):
    """An item of a path setting. What it does not set is taken from the `data` section."""

    columns: Columns = field(default_factory=Columns)
    filter: dict[str, Any] = field(default_factory=dict)
    encoding: str = "auto"
    number: int = 0
    """Its position among the entries of its split."""
    is_one_of_several: bool = False
    """Whether `data.columns` would also apply to other entries, or to the training data."""
    is_held_out: bool = False
    """Whether it is validation or test data."""
    setting: str = ""
    """The key and the path, for messages."""


def read_entries(settings: DataSettings, split: str, value: Any) -> list[Entry]:
    """Returns a split's entries. `value` is a path, an entry, a list of those, or a mapping from names to these."""
    key = f"data.{PATH_KEYS[split]}"
    if value and isinstance(value, dict) and "path" not in value:
        given = [each for name, paths in value.items() for each in _entries(paths, f"{key}.{name}", str(name))]
    else:
        given = _entries(value, key, None)
    entries = []
    for number, entry in enumerate(given):
        if entry.weight is not None and split != "train":
            raise UserError(f"{key} gives {entry.path} a weight, which only training data can have. Remove it.")
        if entry.name is not None and not re.fullmatch(r"\w[\w.-]*", entry.name):
            raise UserError(f"{key} has the name {entry.name!r}. Use letters, digits, '_', '.' and '-'.")
        own: dict[str, Any] = {"columns": settings.columns, "system": settings.system, "revision": settings.revision}
        own["filter"] = settings.filter if split == "train" else without_splits(settings.filter)
        own |= {name: setting for name, setting in vars(entry).items() if setting is not None}
        own |= {"is_one_of_several": len(given) > 1 or split != "train", "is_held_out": split != "train"}
        entries.append(Entry(**own, encoding=settings.encoding, number=number, setting=f"{key}={entry.path}"))
    return entries


def without_splits(training_filter: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the filter for held-out data: the training data's, without the choice of the training split."""

    def chooses_training(values: Any) -> bool:
        listed = values if isinstance(values, list) else [values]
        return any(is_split_name(each) and split_of(each) == "train" for each in listed)

    return {column: values for column, values in flatten(training_filter).items() if not chooses_training(values)}


def _entries(value: Any, key: str, name: str | None) -> list[DataEntry]:
    if value in ([], {}):
        raise UserError(f"{key} is an empty list. Name at least one file.")
    items = {f"{key}.{n}": item for n, item in enumerate(value)} if isinstance(value, list) else {key: value}
    entries = []
    for item_key, item in items.items():
        item = {"name": name} | (item if isinstance(item, dict) else {"path": item})
        _check_keys(item, DataEntry, item_key)
        columns = item.get("columns")
        if isinstance(columns, dict):
            _check_keys(columns, Columns, f"{item_key}.columns")
        entries.append(checked(DataEntry, item, item_key))
    return entries


def _check_keys(given: dict[Any, Any], shape: type, key: str) -> None:
    known = [each.name for each in fields(shape)]
    if unknown := [name for name in given if name not in known]:
        raise UserError(unknown_key(f"{key}.{unknown[0]}", known))
