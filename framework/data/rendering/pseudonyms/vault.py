"""The file beside the key that records what the models have found, and which stand-in each identifier has."""

import contextlib
import hashlib
import json
import secrets
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from framework.errors import UserError

SHORTEST_STAND_IN = 6
"""In letters and digits. A shorter one could not be told from an ordinary word or number in an answer."""
_WAIT_S = 120
_FORMAT = 1
_TABLES = (
    "CREATE TABLE vault (id TEXT)",
    "CREATE TABLE stand_ins (stand_in TEXT PRIMARY KEY, original TEXT, kind TEXT) WITHOUT ROWID",
    "CREATE TABLE spans (text_hash BLOB PRIMARY KEY, spans TEXT) WITHOUT ROWID",
)


class Replacement(NamedTuple):
    """One identifier in a text, with its stand-in."""

    kind: str
    original: str
    stand_in: str


class Vault:
    """An SQLite database that only its owner can read. Jobs share it, and none changes or removes what it holds."""

    def __init__(self, file: Path) -> None:
        self.file = file.absolute()
        self._connection: sqlite3.Connection | None = None
        with self._database() as database:
            database.execute("BEGIN IMMEDIATE")
            (stored_format,) = database.execute("PRAGMA user_version").fetchone()
            if stored_format > _FORMAT:
                raise UserError(f"The pseudonyms' vault {file} is of a later Horseshoe. Upgrade this one.")
            if not stored_format:
                for statement in *_TABLES, f"PRAGMA user_version = {_FORMAT}":
                    database.execute(statement)
                database.execute("INSERT INTO vault VALUES (?)", [secrets.token_hex(16)])
            self.id: str = database.execute("SELECT id FROM vault").fetchone()[0]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connection": None}

    def assign(self, kind: str, original: str, candidates: Iterable[str]) -> str:
        """Returns the first candidate that stands for no other identifier, and records it."""
        with self._database() as database:
            for candidate in candidates:
                database.execute("INSERT OR IGNORE INTO stand_ins VALUES (?, ?, ?)", [candidate, original, kind])
                (owner,) = database.execute("SELECT original FROM stand_ins WHERE stand_in = ?", [candidate]).fetchone()
                if normalize("NFC", owner).lower() == normalize("NFC", original).lower():
                    break
        return candidate

    def starting_with(self, start: str) -> list[Replacement]:
        """Returns the stand-ins that begin like this, the longest first."""
        query = "SELECT kind, original, stand_in FROM stand_ins WHERE stand_in BETWEEN ? AND ?"
        with self._database() as database:
            rows = database.execute(query, [start, start + "\U0010ffff"]).fetchall()
        return sorted(map(Replacement._make, rows), key=lambda each: -len(each.stand_in))

    def spans(self, detector: str, text: str) -> list[list[Any]] | None:
        """Returns what a detector has found in a text, or `None` if it has not read it."""
        with self._database() as database:
            row = database.execute("SELECT spans FROM spans WHERE text_hash = ?", [_hash(detector, text)]).fetchone()
        return json.loads(row[0]) if row else None

    def add_spans(self, detector: str, by_text: Mapping[str, Sequence[Sequence[Any]]]) -> None:
        rows = [(_hash(detector, text), json.dumps(spans)) for text, spans in by_text.items()]
        with self._database() as database:
            database.executemany("INSERT OR IGNORE INTO spans VALUES (?, ?)", rows)

    @contextlib.contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        """One transaction."""
        try:
            if self._connection is None:
                if not self.file.exists():
                    self.file.touch(mode=0o600)
                self._connection = sqlite3.connect(self.file, timeout=_WAIT_S, check_same_thread=False)
            with self._connection:
                yield self._connection
        except (OSError, UnicodeError, sqlite3.Error) as error:
            raise UserError(
                f"The pseudonyms' vault {self.file} cannot be used: {getattr(error, 'strerror', error)}. It lies "
                "beside data.pseudonyms.key_file, whose folder must be writable."
            ) from None


def _hash(detector: str, text: str) -> bytes:
    return hashlib.sha256(json.dumps([detector, text]).encode()).digest()[:16]
