"""The directory of a site's checkpoints. Each is written to a staging folder, then committed by a rename."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from framework.checkpoints import files
from framework.checkpoints.files import CheckpointFolder
from framework.errors import HorseshoeError, LinkError
from framework.system import disk

_SHARD_FILE = re.compile(r"rank-\d+\.(json|safetensors)")
_RUN_ID = re.compile("[0-9a-f]{1,32}")
_STAGING = ".partial"
_SITES = "edge", "cloud", "local"
CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class CheckpointDirectory:
    """One site's checkpoint directory. Names may come over the link, so paths outside it are rejected."""

    own: Path
    """The directory to which this run writes its checkpoints."""
    others: tuple[Path, ...] = ()
    """Further directories with checkpoints from which it may resume."""

    def of_run(self, run_ids: Sequence[str], edge: str = "") -> "CheckpointDirectory":
        """Narrows directories that serve many runs to one run. The first id is its own, the rest its ancestors'.

        The folders of an added `edge` have its name in front, which no id can imitate.
        """
        bases = self.own, *self.others
        ids = [(edge and f"{edge}-") + _checked(run_id, _RUN_ID) for run_id in run_ids]
        own = next((base for base in bases if (base / ids[0]).is_dir()), self.own) / ids[0]
        return CheckpointDirectory(
            own, tuple(base / run_id for base in bases for run_id in ids if (base / run_id).is_dir())
        )

    def search_paths(self, name: str) -> list[Path]:
        return [root / _checked(name, files.NAME) for root in (self.own, *self.others)]

    def site_folder(self, name: str, site: str) -> Path:
        """Returns the folder with one site's shard files of the checkpoint `name`."""
        return self.search_paths(name)[0] / site

    def staging(self, name: str, site: str) -> Path:
        return self.own / f"{_STAGING}-{_checked(name, files.NAME)}-{site}"

    def commit(self, name: str, site: str) -> None:
        """Renames a site's staging folder into place, so that the checkpoint appears complete or not at all."""
        final = self.site_folder(name, site)
        staging = self.staging(name, site)
        disk.sync(staging)
        _remove_site(final)  # left by an abandoned attempt
        if final.exists():  # It holds files of the user's.
            shutil.copytree(final, staging, symlinks=True, copy_function=shutil.move, dirs_exist_ok=True)
            shutil.rmtree(final)
        final.parent.mkdir(exist_ok=True)
        staging.rename(final)
        for folder in final.parent, self.own:
            disk.sync(folder)

    def adopt(self, name: str, takes: Callable[[str], bool]) -> None:
        """Links or copies a checkpoint from the other directories into this one, for each site that `takes` accepts."""
        own, *others = self.search_paths(name)
        for theirs in (folder for other in others if other != own for folder in other.glob("*/")):
            if theirs.is_dir() and takes(theirs.name) and not (own / theirs.name).exists():
                shutil.copytree(theirs, self.staging(name, theirs.name), copy_function=_link_or_copy)
                self.commit(name, theirs.name)

    def write_chunk(self, name: str, site: str, file: str, number: int, chunk: bytes) -> None:
        """Appends a chunk of the other site's shard file to the staging folder. Chunks must come in order."""
        path = self.staging(name, site) / _checked(file, _SHARD_FILE)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab" if number else "wb") as opened:
            opened.write(chunk)
        if len(chunk) < CHUNK_BYTES:
            disk.sync(path)

    def prune(self, remove: Collection[str], emergency_saves: Collection[str] | None) -> None:
        """Deletes staging folders and the checkpoints in `remove`.

        Unless `emergency_saves` is `None`, it also deletes the emergency checkpoints that are not in it.
        """
        for unfinished in self.own.glob(f"{_STAGING}*"):
            shutil.rmtree(unfinished, ignore_errors=True)
        for path, _, is_emergency in checkpoints_in(self.own):
            obsolete = is_emergency and emergency_saves is not None and path.name not in emergency_saves
            if obsolete or path.name in remove:
                remove_checkpoint(path)

    def forget(self) -> list[Path]:
        """Deletes all of a run's checkpoints on a cloud, but not its ancestors'. Returns the directories that stay."""
        own = {path for path in (self.own, *self.others) if path.name == self.own.name}
        for path in own:
            if not any(path.glob("*/edge")):  # If the sites share a disk, the edge's copy is this one.
                CheckpointDirectory(path).prune([each.path.name for each in checkpoints_in(path)], ())
                with contextlib.suppress(OSError):
                    path.rmdir()
        return sorted(path for path in {self.own, *self.others} if checkpoints_in(path))

    def probe(self, token: str) -> Path:
        """Returns the path of a file by which the ranks test whether they all see this directory."""
        return self.own / f"{_STAGING}-{token}" / "probe"


def checkpoints_in(root: Path) -> list[CheckpointFolder]:
    with files.reading(root):
        paths = sorted(root.iterdir()) if root.is_dir() else []
        named = filter(None, map(CheckpointFolder.parse, paths))
        return [folder for folder in named if folder.path.is_dir() and not _is_pruned(folder.path)]


def _is_pruned(folder: Path) -> bool:
    """Whether all that is left of a checkpoint is what a user had put into its folder."""
    try:
        names = {each.name for each in folder.iterdir()}
    except FileNotFoundError:  # Another rank has just removed it.
        return True
    return bool(names) and names.isdisjoint(_SITES)


def remove_checkpoint(folder: Path) -> None:
    """Deletes a checkpoint's files. Those that others have put there stay, and so does the folder that holds them."""
    for site in _SITES:
        with contextlib.suppress(FileNotFoundError):  # Another rank has just removed it.
            _remove_site(folder / site)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _remove_site(folder: Path) -> None:
    listed: Collection[str] = ()
    with contextlib.suppress(HorseshoeError):
        listed = files.read_sealed(folder / files.TRAINER)["files"]
    ours = [file for file in folder.glob("model/**/*") if file.relative_to(folder).as_posix() in listed]
    ours += [
        *folder.glob(".*.partial"),
        *folder.glob("rank-*.lock"),
        *(folder / name for name in shard_files(folder)),
        folder / files.TRAINER,
    ]
    for file in ours:
        with contextlib.suppress(OSError):
            file.unlink()
    for emptied in *folder.glob("model/*/"), folder / "model", folder:
        with contextlib.suppress(OSError):
            emptied.rmdir()


def shard_files(site_folder: Path) -> list[str]:
    return sorted(file.name for file in site_folder.glob("*") if _SHARD_FILE.fullmatch(file.name))


def read_chunk(site_folder: Path, file: str, number: int) -> bytes:
    """Reads one chunk of a shard file. The last one is shorter than `CHUNK_BYTES`."""
    with (site_folder / _checked(file, _SHARD_FILE)).open("rb") as opened:
        opened.seek(number * CHUNK_BYTES)
        return opened.read(CHUNK_BYTES)


def _link_or_copy(source: str, target: str) -> None:
    """No file of a checkpoint is ever changed in place, so two runs can share it."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
        disk.sync(Path(target))


def _checked(name: str, pattern: re.Pattern[str]) -> str:
    if not pattern.fullmatch(name):
        raise LinkError(f"{name!r:.60} is not the name of a checkpoint or of one of its files.")
    return name
