"""One site's folder of checkpoints. A part is put together out of sight, and appears when it is whole."""

import re
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from framework.checkpoints import files
from framework.errors import LinkError
from framework.system import disk

_PART_FILE = re.compile(r"rank-\d+\.(json|safetensors)")
_RUN_ID = re.compile("[0-9a-f]{1,32}")
_STAGING = ".partial"
CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class CheckpointDirectory:
    """Names may have come over the link, so none is let out of these folders."""

    own: Path
    """Where this run's checkpoints go."""
    others: tuple[Path, ...] = ()
    """Where those that it may resume from are."""

    def of_run(self, run_ids: Sequence[str]) -> "CheckpointDirectory":
        """Within folders that serve many runs. The first id is this run's, and the others are of its past."""
        bases, ids = (self.own, *self.others), [_checked(run_id, _RUN_ID) for run_id in run_ids]
        own = next((base for base in bases if (base / ids[0]).is_dir()), self.own) / ids[0]
        return CheckpointDirectory(
            own, tuple(base / run_id for base in bases for run_id in ids if (base / run_id).is_dir())
        )

    def searched(self, name: str) -> list[Path]:
        return [root / _checked(name, files.NAME) for root in (self.own, *self.others)]

    def part(self, name: str, site: str) -> Path:
        return self.searched(name)[0] / site

    def staging(self, name: str, site: str) -> Path:
        return self.own / f"{_STAGING}-{_checked(name, files.NAME)}-{site}"

    def commit(self, name: str, site: str) -> None:
        part, staging = self.part(name, site), self.staging(name, site)
        disk.sync(staging)
        shutil.rmtree(part, ignore_errors=True)  # from an attempt that was given up
        part.parent.mkdir(exist_ok=True)
        staging.rename(part)
        for folder in part.parent, self.own:
            disk.sync(folder)

    def write_chunk(self, name: str, site: str, file: str, number: int, chunk: bytes) -> None:
        """Of a part that comes from the other site, in order."""
        self.staging(name, site).mkdir(parents=True, exist_ok=True)
        with (path := self.staging(name, site) / _checked(file, _PART_FILE)).open("ab" if number else "wb") as opened:
            opened.write(chunk)
        if len(chunk) < CHUNK_BYTES:
            disk.sync(path)

    def tidy(self, remove: Collection[str], emergency_saves: Collection[str] | None) -> None:
        """Removes these checkpoints, whatever was never finished and, if `rescues` are given, all but those."""
        for folder in self.own.glob("*"):
            spent = (
                emergency_saves is not None and files.is_emergency(folder.name) and folder.name not in emergency_saves
            )
            if folder.name.startswith(_STAGING) or (
                files.NAME.fullmatch(folder.name) and (folder.name in remove or spent)
            ):
                shutil.rmtree(folder, ignore_errors=True)

    def probe(self, token: str) -> Path:
        """A file by which ranks find out whether they all see this folder."""
        return self.own / f"{_STAGING}-{token}" / "probe"


def shard_files(part: Path) -> list[str]:
    return sorted(file.name for file in part.glob("*") if _PART_FILE.fullmatch(file.name))


def read_chunk(part: Path, file: str, number: int) -> bytes:
    """The last one of a file is shorter than `CHUNK_BYTES`."""
    with (part / _checked(file, _PART_FILE)).open("rb") as opened:
        opened.seek(number * CHUNK_BYTES)
        return opened.read(CHUNK_BYTES)


def _checked(name: str, pattern: re.Pattern[str]) -> str:
    if not pattern.fullmatch(name):
        raise LinkError(f"{name!r:.60} is no name of a checkpoint or of its files.")
    return name
