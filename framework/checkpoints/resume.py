"""Which checkpoints a run may go on from."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from framework.checkpoints import files
from framework.checkpoints.directory import CheckpointDirectory
from framework.checkpoints.files import Damaged
from framework.checkpoints.metadata import CheckpointMetadata, checkpoints_in
from framework.errors import UserError
from framework.runs.folder import Identity, RunFolder
from framework.settings import TrainerSettings


@dataclass(frozen=True)
class Resume:
    """Where to look. A run's own checkpoints always count, since it may be started again after a failure."""

    folders: dict[str, CheckpointDirectory]
    """By site."""
    origin: RunFolder | None = None
    """The other run that it goes on from."""
    run_ids: tuple[str, ...] = ()
    """This run's, and that one's."""
    only: Path | None = None
    """The one checkpoint of that run that was asked for."""
    required: bool = False
    forks: bool = False
    """Whether it is a new run to W&B."""

    def candidates(self, site: str) -> list[Path]:
        """The newest first. At the same step, a checkpoint comes before a rescue."""
        own, others = self.folders[site].own, self.folders[site].others
        found = [path for root in (own, *(() if self.only else others)) for path in checkpoints_in(root)]
        found = list(dict.fromkeys([*found, *filter(None, [self.only])]))
        return sorted(found, key=lambda path: (-_step(path), files.is_emergency(path.name)))

    def records(self, site: str) -> Iterator[tuple[Path, CheckpointMetadata | Damaged]]:
        for path in self.candidates(site):
            try:
                record = CheckpointMetadata.read(path)
            except Damaged as error:
                yield path, error
                continue
            if record.content["run_id"] in self.run_ids:
                yield path, record


def asked_for(settings: TrainerSettings) -> Path | None:
    return None if settings.resume in (None, "auto") else Path(settings.resume).expanduser().resolve()


def find_resume(settings: TrainerSettings, folder: RunFolder, identity: Identity) -> Resume:
    """For the run that is about to start. What it once went on from counts until it has a checkpoint of its own."""
    run_id = identity.id
    given = Path(identity.resumes) if identity.resumes and not folder.checkpoints() else folder.path
    if (asked := asked_for(settings)) and str(asked) != identity.resumes:
        given = asked
    required = asked is not None or given != folder.path
    origin, only, origin_id, known = RunFolder(given), None, run_id, {}
    if origin.has_run:
        origin_id, known = origin.identity().id, origin.checkpoints().get("folders", {})
    elif required:
        only = given.parent if (given / files.TRAINER).exists() else given
        content = _given_record(only, given).content
        homes = (RunFolder(path) for path in (only.parent.parent, Path(content["run_folder"])))
        origin = next((run for run in homes if run.has_run and run.identity().id == content["run_id"]), origin)
        origin_id, known = content["run_id"], content["folders"]
        if origin == folder and _step(only) < max(map(_step, checkpoints_in(only.parent))):
            raise UserError(
                f"Going back to {only.name} in {folder.path} would overwrite its later checkpoints. Choose another "
                "hydra.run.dir."
            )

    folders = _folders(settings, (folder, run_id), (origin, origin_id), only, known)
    other = origin if origin != folder and origin.has_run else None
    return Resume(folders, other, (run_id, origin_id), only, required, forks=bool(identity.sweep or only))


def _folders(
    settings: TrainerSettings,
    own: tuple[RunFolder, str],
    origin: tuple[RunFolder, str],
    only: Path | None,
    known: dict[str, str],
) -> dict[str, CheckpointDirectory]:
    """By site. A run comes with its id, and `known` is where the origin is on record as having saved."""

    def root(base: str | None, run: RunFolder, run_id: str) -> Path:
        return Path(base).expanduser().resolve() / run_id if base else run.checkpoint_root

    near = [*([only.parent] if only else []), root(settings.checkpoint_dir, *origin), root(None, *origin)]
    near += [Path(path) for site, path in known.items() if site != "cloud"]
    far = [root(settings.cloud_checkpoint_dir, *origin)] if settings.cloud_checkpoint_dir else []
    far += [Path(known["cloud"])] if "cloud" in known else []
    home = root(settings.checkpoint_dir, *own)
    both = cloud = CheckpointDirectory(home, (*near, *far))
    if settings.cloud_checkpoint_dir:
        cloud = CheckpointDirectory(root(settings.cloud_checkpoint_dir, *own), tuple(far))
    return {"edge": CheckpointDirectory(home, tuple(near)), "cloud": cloud, "local": both}


def cloud_folders(settings: TrainerSettings, folder: RunFolder) -> CheckpointDirectory:
    """Of a cloud with a command of its own. Each holds a folder for every run that an edge has brought.

    That command gets a new run folder each time, so it also looks in the run folders beside its own.
    """
    chosen = [
        Path(base).expanduser().resolve() for base in (settings.cloud_checkpoint_dir, settings.checkpoint_dir) if base
    ]
    asked = [RunFolder(path).checkpoint_root for path in filter(None, [asked_for(settings)])]
    beside = folder.path.parent.glob(f"*/{folder.checkpoint_root.name}")
    bases = [*chosen, folder.checkpoint_root, *asked, *beside]
    return CheckpointDirectory(bases[0], tuple(bases[1:]))


def _given_record(folder: Path, given: Path) -> CheckpointMetadata:
    if not files.NAME.fullmatch(folder.name) or not folder.is_dir():
        raise UserError(
            f"trainer.resume={given} is neither a run folder nor a checkpoint, such as RUN/checkpoints/step-000100."
        )
    try:
        return CheckpointMetadata.read(folder)
    except Damaged as error:
        raise UserError(
            f"trainer.resume={given} is damaged: {error}. Name its run folder to get the one before."
        ) from None


def _step(path: Path) -> int:
    return int(path.name.rpartition("-")[2])
