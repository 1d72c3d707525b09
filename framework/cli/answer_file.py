"""The file of `horseshoe generate --to`. It gets each answer as that ends, and the same command can complete it."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from framework.errors import UserError
from framework.system import disk


class AnswerFile:
    """Until all answers are there, a hidden journal beside the file has the command's fingerprint and the answers."""

    def __init__(self, file: Path, fingerprint: str) -> None:
        self._file = file
        self._journal = file.with_name(f".{file.name}.unfinished")
        self._fingerprint = fingerprint
        self.lines: dict[int, str] = {}
        """By the number of their prompt."""
        with self._writing():
            if not (file.exists() or file.is_symlink()):
                return
            if not self._journal.exists():
                raise UserError(f"--to {file} exists already. Name a new file.")
            first, *entries = self._journal.read_text().split("\n")
            if first != fingerprint:
                raise UserError(
                    f"--to {file} has unfinished answers of another model, other prompts or other settings. Repeat "
                    "that command, or name a new file."
                )
            self.lines = dict(map(json.loads, entries[:-1]))  # A last line without its end was being written.

    @contextmanager
    def filling(self, prompts: int) -> Iterator[None]:
        """However the block ends, the file then has the answers so far, in the order of the prompts."""
        with self._writing():
            entries = [self._fingerprint, *map(json.dumps, self.lines.items())]
            disk.write(self._journal, _encoded(entries), private=True)
            self._write_in_order()
        try:
            yield
        finally:
            with self._writing():
                self._write_in_order()
                if not self.lines:
                    self._file.unlink()
                if len(self.lines) in (0, prompts):
                    self._journal.unlink()

    def add(self, number: int, line: str) -> None:
        with self._writing():
            disk.append(self._journal, _encoded([json.dumps([number, line])]))
            self.lines[number] = line
            disk.append(self._file, _encoded([line]))

    def _write_in_order(self) -> None:
        disk.write(self._file, _encoded([line for _, line in sorted(self.lines.items())]), private=True)

    def _writing(self) -> AbstractContextManager[None]:
        return disk.writing(self._file, "Fix that and repeat the command, or name another file with --to.", UserError)


def _encoded(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")
