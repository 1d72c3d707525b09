"""Writing that survives a crash or a power cut."""

import os
from pathlib import Path


def write(file: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, and never a part."""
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
