"""The JSON files of a checkpoint, which carry a format version and their own checksum, and its folders' names."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.errors import HorseshoeError, UserError

FORMAT = 1
TRAINER = "trainer.json"
NAME = re.compile(r"(step|rescue-[0-9a-f]+)-\d+")
"""Of a checkpoint's folder. A rescue is what the survivors of a failure wrote out."""
_BLANK, _FLOAT = "0" * 64, "$float"


class Damaged(HorseshoeError):
    """A checkpoint is not as it was written, or lacks a part."""


def step_name(step: int) -> str:
    return f"step-{step:06}"


def emergency_name(attempt: str, step: int) -> str:
    return f"rescue-{attempt}-{step:06}"


def is_emergency(name: str) -> bool:
    return name.startswith("rescue")


def stamp(attempt: str, step: int) -> str:
    """What all the files of one checkpoint have in common, on both sites."""
    return f"{attempt}-{step}"


def seal(content: Mapping[str, Any]) -> bytes:
    """The checksum is the SHA-256 of the file, with zeros in its own place."""
    plain = _tag_floats(json.loads(json.dumps(content, default=float)))
    unsealed = json.dumps({"checksum": _BLANK, "format": FORMAT, **plain}, indent=1).encode()
    return unsealed.replace(_BLANK.encode(), hashlib.sha256(unsealed).hexdigest().encode(), 1)


def read_sealed(file: Path) -> dict[str, Any]:
    try:
        data = file.read_bytes()
        content = json.loads(data, object_hook=lambda found: float(found[_FLOAT]) if _FLOAT in found else found)
        version, checksum = int(content["format"]), str(content.get("checksum"))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{file} cannot be read ({error})") from None
    if version > FORMAT:
        raise UserError(
            f"{file} is of format {version}, from a newer Horseshoe than this one, which reads up to {FORMAT}. Upgrade."
        )
    if checksum != hashlib.sha256(data.replace(checksum.encode(), _BLANK.encode(), 1)).hexdigest():
        raise Damaged(f"{file} does not match its checksum")
    return content


def digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def check_digest(file: Path, expected: str) -> None:
    try:
        if digest(file) != expected:
            raise Damaged(f"{file} does not match its checksum")
    except OSError as error:
        raise Damaged(f"{file} cannot be read ({error.strerror})") from None


def _tag_floats(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _tag_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_tag_floats, value))
    return {_FLOAT: repr(value)} if isinstance(value, float) and not math.isfinite(value) else value
