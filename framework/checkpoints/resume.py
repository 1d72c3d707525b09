"""Finds the checkpoints from which a run may resume."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.checkpoints import files
from framework.checkpoints.directory import CheckpointDirectory, checkpoints_in
from framework.checkpoints.files import CheckpointFolder, CorruptCheckpoint, UnreadableCheckpoint
from framework.checkpoints.metadata import CheckpointMetadata, try_read
from framework.config.settings import TrainerSettings
from framework.errors import UserError
from framework.runs.folder import Identity, RunFolder


@dataclass(frozen=True)
class Resume:
    """Where a run looks for a checkpoint. Its own always count, since it may be restarted after a failure."""

    folders: dict[str, CheckpointDirectory]
    """The checkpoint directory of each site."""
    origin: RunFolder | None = None
    """The other run from which this one resumes."""
    run_ids: tuple[str, ...] = ()
    """The ids of this run and of its origin."""
    only: CheckpointFolder | None = None
    """The origin's checkpoint, if `trainer.resume` names a single one."""
    required: bool = False
    forks: bool = False
    """Whether it is a new run to W&B."""

    def _candidates(self, site: str) -> list[CheckpointFolder]:
        """Lists checkpoints, newest first. At the same step, a regular one comes before an emergency checkpoint."""
        found = checkpoints_in(self.folders[site].own)
        if self.only:
            found.append(self.only)
        else:
            found += [folder for root in self.folders[site].others for folder in checkpoints_in(root)]
        return sorted(dict.fromkeys(found), key=lambda folder: (-folder.step, folder.is_emergency))

    def checkpoints(self, site: str) -> Iterator[tuple[Path, CheckpointMetadata | CorruptCheckpoint]]:
        """Yields each checkpoint of this run or its origin, newest first, with its metadata or its fault."""
        for folder in self._candidates(site):
            metadata = try_read(folder.path)
            if isinstance(metadata, CorruptCheckpoint) or metadata.content["run_id"] in self.run_ids:
                yield folder.path, metadata

    def earlier(self, site: str, step: int) -> list[CheckpointMetadata]:
        """The origin's readable regular checkpoints up to this step."""
        found = []
        for folder in (each for root in dict.fromkeys(self.folders[site].others) for each in checkpoints_in(root)):
            with contextlib.suppress(CorruptCheckpoint, UnreadableCheckpoint):
                if folder.step <= step and not folder.is_emergency:
                    found.append(CheckpointMetadata.read(folder.path))
        return [each for each in found if each.content["run_id"] in self.run_ids]

    def newest_metadata(self) -> dict[str, Any]:
        """What the newest readable checkpoint records, or nothing. A separately started cloud reads none."""
        found = self.checkpoints("local") if "local" in self.folders else ()
        return next((metadata.content for _, metadata in found if isinstance(metadata, CheckpointMetadata)), {})


def resume_path(settings: TrainerSettings) -> Path | None:
    """Returns the path in `trainer.resume`, if it holds one."""
    return None if settings.resume in (None, "auto") else Path(settings.resume).expanduser().resolve()


def find_resume(settings: TrainerSettings, folder: RunFolder, identity: Identity) -> Resume:
    """Resolves `trainer.resume` for a run about to start. An earlier origin counts until the run has a checkpoint."""
    run_id = identity.id
    given = Path(identity.resumes) if identity.resumes and not folder.checkpoints() else folder.path
    asked = resume_path(settings)
    if asked and str(asked) != identity.resumes:
        given = asked
    required = asked is not None or given != folder.path
    origin = RunFolder(given)
    origin_id = run_id
    only = None
    known = {}
    if origin.has_run:
        origin_id = run_id if origin == folder else origin.identity().id
        known = origin.checkpoints().get("folders", {})
    elif required:
        only, content = _read_given(given)
        homes = (RunFolder(path) for path in (only.path.parent.parent, Path(content["run_folder"])))
        origin = next((run for run in homes if run.has_run and run.identity().id == content["run_id"]), origin)
        origin_id = content["run_id"]
        known = content["folders"]
        if origin == folder and any(other.step > only.step for other in checkpoints_in(only.path.parent)):
            raise UserError(
                f"Resuming from {only.path.name} in {folder.path} would overwrite its later checkpoints. Choose "
                "another hydra.run.dir."
            )

    folders = _site_directories(settings, (folder, run_id), (origin, origin_id), only, known)
    other = origin if origin != folder and origin.has_run else None
    return Resume(folders, other, (run_id, origin_id), only, required, forks=bool(identity.sweep or only))


def _site_directories(
    settings: TrainerSettings,
    own: tuple[RunFolder, str],
    origin: tuple[RunFolder, str],
    only: CheckpointFolder | None,
    known: dict[str, str],
) -> dict[str, CheckpointDirectory]:
    """Returns each site's directory. A run comes with its id, and `known` is where the origin recorded its saves."""

    def root(base: str | None, run: RunFolder, run_id: str) -> Path:
        return Path(base).expanduser().resolve() / run_id if base else run.checkpoint_root

    on_edge = [only.path.parent] if only else []
    on_edge += [root(settings.checkpoint_dir, *origin), root(None, *origin)]
    on_edge += [Path(path) for site, path in known.items() if site != "cloud"]
    in_cloud = [root(settings.cloud_checkpoint_dir, *origin)] if settings.cloud_checkpoint_dir else []
    in_cloud += [Path(known["cloud"])] if "cloud" in known else []
    home = root(settings.checkpoint_dir, *own)
    both = CheckpointDirectory(home, (*on_edge, *in_cloud))
    cloud = both
    if settings.cloud_checkpoint_dir:
        cloud = CheckpointDirectory(root(settings.cloud_checkpoint_dir, *own), tuple(in_cloud))
    return {"edge": CheckpointDirectory(home, tuple(on_edge)), "cloud": cloud, "local": both}


def run_id_in_checkpoints(settings: TrainerSettings, folder: RunFolder) -> str | None:
    """Returns the id of the run in `folder` as its checkpoints have it, for when run.json is damaged."""
    shared = Path(settings.checkpoint_dir).expanduser().glob("*") if settings.checkpoint_dir else ()
    for root in folder.checkpoint_root, *shared:
        for metadata in (try_read(checkpoint.path) for checkpoint in checkpoints_in(root)):
            if isinstance(metadata, CheckpointMetadata) and (
                root == folder.checkpoint_root or metadata.content["run_folder"] == str(folder.path)
            ):
                return metadata.content["run_id"]
    return None


def cloud_directory(settings: TrainerSettings, folder: RunFolder) -> CheckpointDirectory:
    """Returns the directories of a separately started cloud. Each holds a folder for every edge's run.

    Its command gets a new run folder each time, so it also looks in the run folders beside its own.
    """
    chosen = settings.cloud_checkpoint_dir, settings.checkpoint_dir
    bases = [Path(base).expanduser().resolve() for base in chosen if base] + [folder.checkpoint_root]
    if asked := resume_path(settings):
        bases.append(RunFolder(asked).checkpoint_root)
    bases += folder.path.parent.glob(f"*/{folder.checkpoint_root.name}")
    return CheckpointDirectory(bases[0], tuple(bases[1:]))


def _read_given(given: Path) -> tuple[CheckpointFolder, dict[str, Any]]:
    """Returns the checkpoint that `trainer.resume` names, itself or by its leader's site, and its metadata."""
    folder = CheckpointFolder.parse(given.parent if (given / files.TRAINER).exists() else given)
    if folder is None or not folder.path.is_dir():
        raise UserError(
            f"trainer.resume={given} is neither a run folder nor a checkpoint, such as RUN/checkpoints/step-000100."
        )
    try:
        return folder, CheckpointMetadata.read(folder.path).content
    except CorruptCheckpoint as error:
        raise UserError(
            f"trainer.resume={given} is damaged: {error}. Name its run folder to get the one before."
        ) from None
