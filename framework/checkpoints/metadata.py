"""Finds checkpoints on disk, and reads what the leader has written in them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.checkpoints import files
from framework.checkpoints.files import Damaged
from framework.errors import UserError
from framework.runs.folder import RunFolder
from framework.system.terminal import print_problem, short_path

MODEL = "model"


@dataclass(frozen=True)
class CheckpointMetadata:
    """The leader's part of a checkpoint."""

    folder: Path
    content: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "CheckpointMetadata":
        """`folder` is the checkpoint's."""
        file = next(folder.glob(f"*/{files.TRAINER}"), None)
        if file is None:
            raise Damaged(f"{folder} has no {files.TRAINER}")
        record = cls(file.parent, files.read_sealed(file))
        record.content["config"].setdefault("peft", {"method": "none"})
        for name, digest in record.content["files"].items():
            files.check_digest(file.parent / name, digest)
        return record

    @property
    def name(self) -> str:
        return self.folder.parent.name

    @property
    def model_folder(self) -> Path:
        """It has all of a Hugging Face folder but the weights."""
        return self.folder / MODEL

    @property
    def step(self) -> int:
        return self.content["state"]["step"]


def checkpoints_in(root: Path) -> list[Path]:
    return sorted(path for path in root.glob("*") if files.NAME.fullmatch(path.name) and path.is_dir())


def checkpoints_at(path: Path) -> list[Path]:
    """`path` is a run folder, a folder of checkpoints, one of those, or a site's part of it."""
    if (run := RunFolder(path)).has_run:
        roots = [run.checkpoint_root, *map(Path, run.checkpoints().get("folders", {}).values())]
        found = [checkpoint for root in roots for checkpoint in checkpoints_in(root)]
    elif any(path.glob("rank-*.json")):
        found = [path.resolve().parent]
    else:
        found = checkpoints_in(path) or [path] * any(path.glob("*/rank-*.json"))
    if not (found := [checkpoint.resolve() for checkpoint in found if not files.is_emergency(checkpoint.name)]):
        raise UserError(f"{path} is no checkpoint, and holds none.")
    return found


def newest_first(folders: Collection[Path]) -> Iterator[CheckpointMetadata]:
    """The records of these checkpoints, which must be of one run. It warns of those that it cannot read."""
    leading = {folder for folder in folders if any(folder.glob(f"*/{files.TRAINER}"))}
    if not leading:
        raise UserError("This is the cloud's part alone. Name the edge's too.")
    records: dict[Path, CheckpointMetadata | Damaged] = {}
    for folder in sorted(leading, key=lambda folder: (folder.name, folder), reverse=True):
        try:
            records[folder] = CheckpointMetadata.read(folder)
        except Damaged as error:
            records[folder] = error
    runs = {
        record.content["run_id"]: folder for folder, record in records.items() if isinstance(record, CheckpointMetadata)
    }
    if len(runs) > 1:
        raise UserError(f"{' and '.join(map(str, runs.values()))} are of different runs. Name one.")
    for folder, record in records.items():
        if isinstance(record, CheckpointMetadata):
            yield record
        else:
            warn_skipped(folder, record)


def warn_skipped(folder: Path, fault: Damaged) -> None:
    print_problem(f"The checkpoint {short_path(folder)} is passed over: {fault}.", "Warning")
