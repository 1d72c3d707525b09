"""A folder of the sample cache: filled by one job at a time, complete or absent, and verified before each use."""

import shutil
import zlib
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from framework.errors import UserError
from framework.system.terminal import print_warning

_CHECKSUMS = "checksums.txt"


def cached(folder: Path, fill: Callable[[Path], None]) -> Path:
    """Returns `folder`, which `fill` first writes if it is missing or damaged. Other jobs wait meanwhile."""
    if _is_intact(folder):
        return folder
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if _is_intact(folder):
                return folder
            if folder.exists():
                print_warning(f"The sample cache {folder} is damaged, so the data is tokenized again.")
                shutil.rmtree(folder) if folder.is_dir() else folder.unlink()
            shutil.rmtree(partial, ignore_errors=True)
            try:
                partial.mkdir(mode=0o700)
                fill(partial)
                (partial / _CHECKSUMS).write_bytes(_checksums(partial))
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise UserError(
            f"The sample cache in {folder.parent} cannot be written: {error.strerror or error}. Make room there, or "
            "set data.cache_dir to another folder."
        ) from None
    return folder


def _is_intact(folder: Path) -> bool:
    try:
        return (folder / _CHECKSUMS).read_bytes() == _checksums(folder)
    except OSError:
        return False


def _checksums(folder: Path) -> bytes:
    """The folder's key, and the size and CRC-32 of each of its arrays and JSON files."""
    lines = [folder.stem]
    for path in sorted([*folder.glob("*.bin"), *folder.glob("*.json")]):
        checksum = 0
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
            lines.append(f"{path.name} {file.tell()} {checksum:08x}")
    return "\n".join(lines).encode()
