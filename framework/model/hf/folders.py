"""Writes an export's folder whole or not at all, and keeps the files that others have put there."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from framework.errors import UserError

_MARK = ".horseshoe-export"
_STAGING = ".horseshoe-partial"
_WEIGHTS = "model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors"


def is_empty(folder: Path) -> bool:
    """Whether there is nothing at this path, or a folder with at most what an interrupted export has left."""
    return not folder.exists() or (folder.is_dir() and all(each.name == _STAGING for each in folder.iterdir()))


def claim_export_folder(folder: Path, run_folder: Path) -> None:
    """A run may export within its own folder. It may take an empty one elsewhere, which it marks as Horseshoe's."""
    if folder.resolve().is_relative_to(run_folder.resolve()) or (folder / _MARK).exists():
        return
    if not is_empty(folder):
        raise UserError(
            f"The model would be exported to {folder.resolve()}, which holds files that Horseshoe has not written. "
            "Move them away, and repeat the command."
        )
    folder.resolve().mkdir(parents=True, exist_ok=True)
    (folder / _MARK).touch()


@contextmanager
def atomic_folder(folder: Path, last: str, written: list[str]) -> Iterator[Path]:
    """Yields a staging folder. Once that is complete, its files appear in `folder`, and their names in `written`.

    An existing folder may be a mount point or hold other files, so it stays. It lacks the file `last`, without which
    nothing loads it, while the files of an earlier export are replaced.
    """
    folder = folder.resolve()
    staging = folder / _STAGING if folder.exists() else folder.with_name(f".{folder.name}{_STAGING}")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        files = sorted(staging.iterdir(), key=lambda file: file.name == last)
        for file in files:
            shutil.copymode(files[-1], file)  # safetensors ignores the umask.
        if staging.parent == folder:
            has_weights = any(file.match(pattern) for file in files for pattern in _WEIGHTS)
            for pattern in (last, *_WEIGHTS) if has_weights else (last,):
                for outdated in folder.glob(pattern):
                    outdated.unlink()
            for file in files:
                file.rename(folder / file.name)
        else:
            staging.rename(folder)
        written += [file.name for file in files]
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
