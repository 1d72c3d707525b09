"""Finds checkpoints on disk, and reads their metadata: the trainer.json that the leader writes."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.checkpoints import files
from framework.checkpoints.directory import checkpoints_in
from framework.checkpoints.files import CorruptCheckpoint, UnreadableCheckpoint
from framework.config.references import from_environment
from framework.errors import UserError
from framework.runs.folder import RunFolder
from framework.runs.migration import upgraded_checkpoint
from framework.runs.monitor import Monitor
from framework.runs.schemas import revision_key
from framework.system.terminal import print_warning, short_path

MODEL = "model"


@dataclass(frozen=True)
class CheckpointMetadata:
    """A checkpoint's trainer.json: the step, the config and the trainer's state. `folder` is the leader's site's."""

    folder: Path
    content: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "CheckpointMetadata":
        """Reads the metadata of the checkpoint in `folder`, and verifies the files that it lists."""
        file = next(iter(files.find(folder, files.TRAINER)), None)
        if file is None:
            raise CorruptCheckpoint(f"{folder} has no {files.TRAINER}")
        metadata = cls(file.parent, upgraded_checkpoint(files.read_sealed(file)))
        for name, digest in metadata.content["files"].items():
            files.check_digest(file.parent / name, digest)
        return metadata

    @property
    def name(self) -> str:
        return self.folder.parent.name

    @property
    def model_folder(self) -> Path:
        """The model's config and tokenizer: a Hugging Face folder without the weights."""
        return self.folder / MODEL

    def model_files(self) -> dict[str, bytes]:
        return {name.removeprefix(f"{MODEL}/"): (self.folder / name).read_bytes() for name in self.content["files"]}

    @property
    def model_revision(self) -> str | None:
        """The commit of the model that the run began with, if that came from the Hub."""
        model = from_environment(self.content["config"], "model")["model"]
        return self.content["revisions"].get(revision_key("models", model["path"], model["revision"]))

    @property
    def monitor(self) -> Monitor:
        """The metric by which its run chose the best checkpoint."""
        return Monitor(*self.content["monitor"])

    @property
    def step(self) -> int:
        return self.content["state"]["step"]


def try_read(folder: Path) -> CheckpointMetadata | CorruptCheckpoint:
    try:
        return CheckpointMetadata.read(folder)
    except CorruptCheckpoint as error:
        return error


def checkpoints_at(path: Path) -> list[Path]:
    """Lists the regular checkpoints at a run folder, a checkpoint directory, a checkpoint or one of its sites."""
    run = RunFolder(path)
    if run.has_run:
        roots = [run.checkpoint_root, *map(Path, run.checkpoints().get("folders", {}).values())]
        found = [checkpoint.path for root in roots for checkpoint in checkpoints_in(root)]
    elif any(path.glob("rank-*.json")):
        found = [path.resolve().parent]
    else:
        found = [checkpoint.path for checkpoint in checkpoints_in(path)]
        if not found and any(path.glob("*/rank-*.json")):
            found = [path]
    if not (found := [checkpoint.resolve() for checkpoint in found if not files.is_emergency(checkpoint.name)]):
        raise UserError(f"{path} is no checkpoint, and holds none.")
    return found


def newest_first(folders: Collection[Path], warns: bool = True) -> Iterator[CheckpointMetadata]:
    """Yields the metadata of these checkpoints, which must be of one run. It skips damaged ones."""
    with_metadata = {folder for folder in folders if any(folder.glob(f"*/{files.TRAINER}"))}
    if not with_metadata:
        raise UserError("These are only the cloud's shard files. Name the edge's too.")
    ordered = sorted(with_metadata, key=lambda folder: (folder.name, folder), reverse=True)
    found: dict[Path, CheckpointMetadata | Exception] = {}
    for folder in ordered:
        try:
            found[folder] = CheckpointMetadata.read(folder)
        except (CorruptCheckpoint, UnreadableCheckpoint) as error:
            found[folder] = error
    runs = {each.content["run_id"]: folder for folder, each in found.items() if isinstance(each, CheckpointMetadata)}
    if len(runs) > 1:
        raise UserError(f"{' and '.join(map(str, runs.values()))} are of different runs. Name one.")
    for folder, metadata in found.items():
        if isinstance(metadata, CheckpointMetadata):
            yield metadata
        elif not isinstance(metadata, CorruptCheckpoint):
            raise metadata
        elif warns:
            warn_skipped(folder, metadata)


def best_of(folders: Collection[Path]) -> tuple[CheckpointMetadata, Monitor]:
    """The best of one run's checkpoints, by the monitor and on the validation samples of the newest."""
    if not (found := list(newest_first(folders))):
        raise UserError("There is no complete checkpoint.")
    monitor = found[0].monitor
    validation = found[0].content.get("validation")
    by_step = {each.step: each for each in found if each.content.get("validation") == validation}
    if (step := monitor.best_step({step: each.content["state"]["metrics"] for step, each in by_step.items()})) is None:
        raise UserError(f"None of these checkpoints has {monitor.metric}, so none is the best. Leave out --best.")
    return by_step[step], monitor


def warn_skipped(folder: Path, fault: CorruptCheckpoint) -> None:
    print_warning(f"The checkpoint {short_path(folder)} is skipped: {fault}.")
