"""Makes the relative paths in a stored config mean what they meant in the folder where its run was started."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_KEYS = (
    *("model.path", "trainer.checkpoint_dir", "trainer.cloud_checkpoint_dir", "link.certs", "link.models"),
    *("data.path", "data.val_path", "data.test_path", "data.template", "data.cache_dir"),
    *("data.pseudonyms.names", "data.pseudonyms.patterns", "data.pseudonyms.key_file", "data.pseudonyms.models"),
)
_NO_PATHS = "auto", "plain", "chatml"


def anchored(stored: Mapping[str, Any], working_folder: str | None) -> dict[str, Any]:
    """A value that names nothing in that folder stays: it is a Hub id, or the project has moved."""
    config = copy.deepcopy(dict(stored))
    for *parents, name in (key.split(".") for key in _KEYS if working_folder):
        section = config
        for parent in parents:
            section = section.get(parent, {})
        if name in section:
            section[name] = _anchored(section[name], Path(str(working_folder)))
    return config


def _anchored(value: Any, folder: Path) -> Any:
    if isinstance(value, list):
        return [_anchored(item, folder) for item in value]
    if isinstance(value, dict):  # an entry, or named sets
        return value | {key: _anchored(value[key], folder) for key in (["path"] if "path" in value else value)}
    if not isinstance(value, str) or value in _NO_PATHS or value.startswith(("/", "~", "bundled:")):
        return value
    file = re.split("[:@]", value)[0]  # without a sheet, a subset or a split
    exists = (folder / file).exists() or ("*" in file and any(folder.glob(file)))
    return str(folder / value) if exists else value
