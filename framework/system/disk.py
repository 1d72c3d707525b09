"""File writes that survive a crash or a power cut."""

import os
from pathlib import Path


def write(file: Path, content: bytes) -> None:
    """Writes a file atomically: a reader sees the old content or the new, and never half of it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.partial")
    partial.write_bytes(content)
    sync(partial)
    partial.replace(file)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
