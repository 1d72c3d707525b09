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
_TEMPLATES = "chat_template.jinja", "additional_chat_templates/*.jinja"
"""One that an earlier export has left would win over a new one in tokenizer_config.json."""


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
        files = sorted(filter(Path.is_file, staging.rglob("*")), key=lambda file: file.name == last)
        names = [file.relative_to(staging) for file in files]
        for file in files:
            shutil.copymode(files[-1], file)  # safetensors ignores the umask.
        if staging.parent == folder:
            has_weights = any(file.match(pattern) for file in files for pattern in _WEIGHTS)
            for pattern in (last, *_TEMPLATES, *(_WEIGHTS if has_weights else ())):
                for outdated in folder.glob(pattern):
                    outdated.unlink()
            for name in names:
                # The others are the base's own, such as README.md, and the user may have rewritten them.
                if name.suffix in (".json", ".jinja", ".safetensors") or not (folder / name).exists():
                    (folder / name).parent.mkdir(exist_ok=True)
                    (staging / name).rename(folder / name)
        else:
            staging.rename(folder)
        written += map(str, names)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
