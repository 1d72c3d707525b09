"""In-memory snapshots of a rank's state, from which a thread writes an emergency checkpoint when a peer dies."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from framework.checkpoints.shard_files import State, copy_to_host


class Snapshots:
    """Host copies of a rank's state at its last two steps. Ranks differ by one update at most, so all share one."""

    def __init__(self) -> None:
        self._steps: dict[int, dict[str, State]] = {}
        self._live: dict[int, Callable[[], dict[str, State]]] = {}
        self._lock = threading.Lock()

    def take(self, step: int, states: Mapping[str, State]) -> None:
        with self._lock:
            oldest = self._steps.pop(min(self._steps)) if len(self._steps) == 2 else {}
            self._steps[step] = copy_to_host(states, reuse=oldest)

    @contextmanager
    def changing(self, step: int, states: Callable[[], dict[str, State]]) -> Iterator[None]:
        """Wraps an update, with no copy: the live state then stands for `step`. An emergency save waits for it."""
        with self._lock:
            self._live = {}
            yield
            self._live = {step: states}

    def emergency_save(
        self, file_of: Callable[[int], Path], write: Callable[[Path, int, dict[str, State]], None]
    ) -> None:
        """Writes every snapshot, with no collective. Of ranks with the same shards, the first writes their file."""
        with self._lock:
            live = {step: states() for step, states in self._live.items()}
            for step, states in sorted((self._steps | live).items(), reverse=True):
                file = file_of(step)
                file.parent.mkdir(parents=True, exist_ok=True)
                with FileLock(file.with_suffix(".lock")):
                    if not file.exists():
                        write(file, step, states)
