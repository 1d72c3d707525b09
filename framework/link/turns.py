"""The line in which edges wait for a cloud that serves one job at a time."""

import contextlib
import json
import threading
import time
from pathlib import Path

from framework.system import disk

_PATIENCE_S = 60.0
"""An edge that has not dialed for so long has left the line. It allows for an edge that restarts its ranks."""


class Turns:
    """Each certificate has one place. The line is kept in a file, since each job has new processes."""

    def __init__(self, file: Path, patience_s: float = _PATIENCE_S) -> None:
        self._file = file
        self._patience_s = patience_s
        self._lock = threading.Lock()
        self._last_seen: dict[str, float] = {}
        with contextlib.suppress(OSError, ValueError):
            self._last_seen = dict.fromkeys(json.loads(file.read_bytes()), time.monotonic())

    def place(self, edge: str) -> int:
        """Puts an edge at the end unless it is in line, and returns its place, from 1."""
        with self._lock:
            self._keep(self._waiting() | {edge: time.monotonic()})
            return list(self._last_seen).index(edge) + 1

    def put_first(self, edge: str) -> None:
        with self._lock:
            self._keep({edge: 0.0} | self._waiting() | {edge: time.monotonic()})

    def leave(self, edge: str) -> None:
        with self._lock:
            self._keep({name: seen for name, seen in self._waiting().items() if name != edge})

    @property
    def is_empty(self) -> bool:
        return not self._waiting()

    def _waiting(self) -> dict[str, float]:
        return {name: seen for name, seen in self._last_seen.items() if time.monotonic() - seen < self._patience_s}

    def _keep(self, last_seen: dict[str, float]) -> None:
        if list(last_seen) != list(self._last_seen):
            with contextlib.suppress(OSError):  # On a full disk, the line forms anew after this job.
                disk.write(self._file, json.dumps(list(last_seen)).encode())
        self._last_seen = last_seen
