"""Writes to small files that wait in memory while the disk refuses them, so that a full disk does not end a run.

Like the kernel's page cache, the backlog belongs to the process, and `read` sees through it.
"""

import contextlib
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from framework.system import disk
from framework.system.terminal import print_warning, short_path


class PendingWrite(NamedTuple):
    content: bytes
    appends: bool
    private: bool = False


_pending: dict[Path, PendingWrite] = {}
_warned_of: set[Path] = set()
_lock = threading.RLock()


def write(file: Path, content: bytes, private: bool = False) -> None:
    """Replaces a file atomically, now or once there is room."""
    with _lock:
        _pending[file] = PendingWrite(content, appends=False, private=private)
        flush()


def append(file: Path, content: bytes) -> None:
    """Appends all of `content` to a file, now or once there is room."""
    with _lock:
        earlier = _pending.get(file, PendingWrite(b"", appends=True))
        _pending[file] = earlier._replace(content=earlier.content + content)
        flush()


def remove(file: Path) -> None:
    with _lock:
        _pending.pop(file, None)
        file.unlink(missing_ok=True)


def read(file: Path) -> bytes | None:
    """Returns what the file will hold once the backlog is written, or `None` if there is no such file."""
    with _lock:
        pending = _pending.get(file)
        if pending is None or pending.appends:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                return file.read_bytes() + (pending.content if pending else b"")
        return pending.content if pending else None


def flush() -> dict[Path, OSError]:
    """Tries every pending write, and returns those that failed. It warns once for each folder."""
    failures = {}
    with _lock:
        for file, (content, appends, private) in list(_pending.items()):
            try:
                if appends:
                    disk.append(file, content)
                else:
                    disk.write(file, content, private)
                del _pending[file]
            except OSError as error:
                failures[file] = error
                if file.parent not in _warned_of:
                    _warned_of.add(file.parent)
                    print_warning(
                        f"{short_path(file)} cannot be written: {error.strerror}. The run continues, and keeps its "
                        "metrics in memory until there is room."
                    )
    return failures


def take(folder: Path | None = None) -> dict[Path, PendingWrite]:
    """Gives up the pending writes, or those in `folder`, for another process to `adopt`."""
    with _lock:
        return {file: _pending.pop(file) for file in list(_pending) if folder in (None, file.parent)}


def adopt(writes: Mapping[Path, PendingWrite]) -> None:
    with _lock:
        _pending.update(writes)
        _warned_of.update(file.parent for file in writes)
