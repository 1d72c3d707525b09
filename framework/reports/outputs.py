"""Writes the pages and pictures that commands make, and never over a file that someone else has written."""

from pathlib import Path

from framework.errors import UserError
from framework.system import disk

SIGNATURE = "Written by Horseshoe"
"""Each picture and JSON file has it in its metadata."""
_IN_A_PAGE = " · Horseshoe</title>"


def check_output(file: Path) -> None:
    """Refuses a file that Horseshoe has not written. Call it before long work too, to fail early."""
    with disk.writing(file, "Name another file with --to.", UserError):
        content = file.read_bytes() if file.exists() else b""
    if content and not any(mark.encode() in content for mark in (SIGNATURE, _IN_A_PAGE)):
        raise UserError(f"{file} exists, and Horseshoe has not written it. Move it away, or name another with --to.")


def write_output(file: Path, content: bytes, private: bool = False) -> None:
    check_output(file)
    with disk.writing(file, "Name another file with --to.", UserError):
        disk.write(file, content, private)
