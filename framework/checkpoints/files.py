"""The names of checkpoint folders, and their JSON files, which carry a format version and a checksum."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from framework.errors import HorseshoeError, UserError
from framework.system import disk

FORMAT = 1
TRAINER = "trainer.json"
NAME = re.compile(r"(?:step|rescue-(?P<attempt>[0-9a-f]+))-(?P<step>\d+)")
_BLANK = "0" * 64
_FLOAT = "$float"


class CorruptCheckpoint(HorseshoeError):
    """A checkpoint is corrupt or incomplete."""


class UnreadableCheckpoint(UserError):
    """Reading a checkpoint failed, as on an I/O error. Its content may well be intact."""


class CheckpointFolder(NamedTuple):
    """A checkpoint's folder, with the fields that its name encodes."""

    path: Path
    step: int
    is_emergency: bool
    """Whether the survivors of a failure wrote it. Such a folder is called `rescue-*`."""

    @classmethod
    def parse(cls, path: Path) -> "CheckpointFolder | None":
        match = NAME.fullmatch(path.name)
        return cls(path, int(match["step"]), match["attempt"] is not None) if match else None


def step_name(step: int) -> str:
    return f"step-{step:06}"


def emergency_name(attempt: str, step: int) -> str:
    return f"rescue-{attempt}-{step:06}"


def is_emergency(name: str) -> bool:
    folder = CheckpointFolder.parse(Path(name))
    return folder is not None and folder.is_emergency


def stamp(attempt: str, step: int) -> str:
    """Returns the id that all files of one checkpoint share, on both sites."""
    return f"{attempt}-{step}"


def seal(content: Mapping[str, Any]) -> bytes:
    """Serializes `content` as JSON, with the format and a checksum: the file's SHA-256 with zeros in its place."""
    plain = _tag_floats(json.loads(json.dumps(content, default=float)))
    unsealed = json.dumps({"checksum": _BLANK, "format": FORMAT, **plain}, indent=1).encode()
    return unsealed.replace(_BLANK.encode(), hashlib.sha256(unsealed).hexdigest().encode(), 1)


def read_sealed(file: Path) -> dict[str, Any]:
    """Reads a file that `seal` made. Raises `CorruptCheckpoint` if it is missing or fails its checksum."""
    with reading(file):
        data = file.read_bytes()
    try:
        content = json.loads(data, object_hook=lambda found: float(found[_FLOAT]) if _FLOAT in found else found)
        version = int(content["format"])
        checksum = str(content.get("checksum"))
    except (ValueError, KeyError, TypeError) as error:
        raise CorruptCheckpoint(f"{file} is damaged ({error})") from None
    if version > FORMAT:
        raise UserError(
            f"{file} is of format {version}, from a newer Horseshoe than this one, which reads up to {FORMAT}. Upgrade."
        )
    if checksum != hashlib.sha256(data.replace(checksum.encode(), _BLANK.encode(), 1)).hexdigest():
        raise CorruptCheckpoint(f"{file} does not match its checksum")
    return content


def check_digest(file: Path, expected: str) -> None:
    with reading(file):
        if disk.digest(file) != expected:
            raise CorruptCheckpoint(f"{file} does not match its checksum")


def find(folder: Path, pattern: str) -> list[Path]:
    """Lists the files in or under `folder` that match `pattern`. Unlike `rglob`, it skips no unreadable folder."""
    with reading(folder):
        children = sorted(folder.iterdir()) if folder.is_dir() else []
        return [file for child in children for file in ([child] if child.match(pattern) else find(child, pattern))]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Raises `CorruptCheckpoint` for a missing file, and `UnreadableCheckpoint` for any other `OSError`."""
    try:
        yield
    except FileNotFoundError:
        raise CorruptCheckpoint(f"{path} is missing") from None
    except OSError as error:
        raise UnreadableCheckpoint(
            f"{path} cannot be read: {error.strerror}. The checkpoint is left as it is. Fix that and try again, or "
            "move it away to resume from the one before."
        ) from None


def _tag_floats(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON lacks, by tagged strings."""
    if isinstance(value, dict):
        return {key: _tag_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_tag_floats, value))
    return {_FLOAT: repr(value)} if isinstance(value, float) and not math.isfinite(value) else value
