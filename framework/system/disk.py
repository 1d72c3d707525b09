"""File writes that survive a crash, a power cut or a full disk."""

import contextlib
import errno
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from framework.errors import StorageError


def write(file: Path, content: bytes, private: bool = False) -> None:
    """Writes a file atomically: a reader sees the old content or the new, and never half of it.

    Only its owner can read a `private` file. Every file that may hold text from the data must be private.
    """
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        partial.touch(0o600 if private else 0o666, exist_ok=False)
        partial.write_bytes(content)
        sync(partial)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def append(file: Path, content: bytes) -> None:
    """Appends all of `content`, or raises and leaves the file as it was."""
    size = file.stat().st_size if file.exists() else 0
    try:
        with file.open("ab") as opened:
            opened.write(content)
    except OSError:
        with contextlib.suppress(OSError):
            os.truncate(file, size)
        raise


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def is_full(error: BaseException) -> bool:
    """Whether an error comes from a full disk, a quota or a limit on the size of files."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def writing(path: Path, advice: str, kind: type[Exception] = StorageError) -> Iterator[None]:
    """Raises an error of this `kind`, which ends in `advice`, if the block fails to write `path`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise kind(f"{path} cannot be written: {error}. {advice}") from None
