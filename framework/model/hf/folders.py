"""Writes an export's folder atomically, and keeps the files that others have put there."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from framework.errors import UserError
from framework.model.hf.repository import WEIGHTS, WEIGHTS_INDEX
from framework.model.hf.tokenizer import TEMPLATE_FILES

_MARK = ".horseshoe-export"
_STAGING = ".horseshoe-partial"
_WEIGHT_FILES = WEIGHTS, WEIGHTS_INDEX, "model-?????-of-?????.safetensors"


def is_empty(folder: Path) -> bool:
    """Whether there is nothing at this path, or a folder with at most what an interrupted export has left."""
    return not folder.exists() or (folder.is_dir() and all(each.name == _STAGING for each in folder.iterdir()))


def claim_export_folder(folder: Path, run_folder: Path) -> None:
    """Checks that a run may export to `folder`. Outside the run folder, it must be empty or marked as Horseshoe's."""
    if folder.resolve().is_relative_to(run_folder.resolve()) or (folder / _MARK).exists():
        return
    if not is_empty(folder):
        raise UserError(
            f"The model would be exported to {folder.resolve()}, which holds files that Horseshoe has not written. "
            "Move them away, and repeat the command."
        )
    folder.resolve().mkdir(parents=True, exist_ok=True)
    (folder / _MARK).touch()


def write_export(
    folder: Path, files: Mapping[str, bytes], last: str, write_weights: Callable[[Path], None]
) -> list[str]:
    """Writes the weights and the `files` into a staging folder, moves them to `folder`, and returns their names.

    An existing folder may be a mount point or hold other files, so it stays. Nothing can load it without the file
    `last`, which is therefore absent while the files of an earlier export are replaced.
    """
    folder = folder.resolve()
    staging = folder / _STAGING if folder.exists() else folder.with_name(f".{folder.name}{_STAGING}")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        write_weights(staging)
        for path, content in files.items():
            (staging / path).parent.mkdir(exist_ok=True)
            (staging / path).write_bytes(content)
        names = [file.relative_to(staging) for file in staging.rglob("*") if file.is_file()]
        names.sort(key=lambda name: name.name == last)
        for name in names:
            shutil.copymode(staging / last, staging / name)  # safetensors ignores the umask.
        if staging.parent == folder:
            _replace_files(folder, staging, names)
        else:
            staging.rename(folder)
        return list(map(str, names))
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _replace_files(folder: Path, staging: Path, names: Sequence[Path]) -> None:
    # A template file of an earlier export would win over a new template in tokenizer_config.json.
    outdated = [str(names[-1]), *TEMPLATE_FILES]
    if any(name.match(pattern) for name in names for pattern in _WEIGHT_FILES):
        outdated += _WEIGHT_FILES
    for pattern in outdated:
        for file in folder.glob(pattern):
            file.unlink()
    for name in names:
        # Other files come from the base model, such as README.md, and the user may have edited them.
        if name.suffix in (".json", ".jinja", ".safetensors") or not (folder / name).exists():
            (folder / name).parent.mkdir(exist_ok=True)
            (staging / name).rename(folder / name)
