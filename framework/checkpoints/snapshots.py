"""In-memory snapshots of a rank's state, from which a thread writes an emergency checkpoint when a peer dies."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock
from torch import Tensor

from framework.checkpoints.shard_files import State
from framework.system.background import Background, Outcome, returned

_CHUNK_BYTES = 1 << 26
"""A power of two, since pinned memory is rounded up to one. A chunk delays the link's copies by a few milliseconds."""


class _HostCopy(NamedTuple):
    """A tensor in chunks of host memory, which is pinned if the tensor is a GPU's."""

    shape: torch.Size
    chunks: list[Tensor]


class Snapshots:
    """A rank's state at its last two steps. Ranks differ by one update at most, so all share one.

    With `copied_after`, a thread copies each step's to the host during the next step's passes, which do not change it.
    Where that takes longer than the passes, the update waits. With `changing`, the step before stays on the device.
    """

    def __init__(self, device: torch.device) -> None:
        self._steps: dict[int, dict[str, State]] = {}
        self._live: dict[int, Callable[[], dict[str, State]]] = {}
        self.lock = threading.Lock()
        """Whoever holds it knows that no other thread reads the rank's state."""
        self._copier = Background("snapshots", device)
        self._copying: Outcome | None = None

    @contextmanager
    def copied_after(self, step: int, states: Callable[[], dict[str, State]]) -> Iterator[None]:
        """Wraps an update. That waits for the copy of the step before, and an emergency save waits for its own."""
        if self._copying:
            returned(self._copying.get())
        yield
        current = states()
        self.lock.acquire()  # The copy releases it. Until then, an emergency save would miss this step.
        self._copying = self._copier.submit(lambda: self._take(step, current))

    def _take(self, step: int, states: Mapping[str, State]) -> None:
        try:
            old = self._steps.pop(min(self._steps)) if len(self._steps) == 2 else {}
            self._steps[step] = {
                name: {key: self._copy(value, old.get(name, {}).get(key)) for key, value in state.items()}
                for name, state in states.items()
            }
        finally:
            self.lock.release()

    def _copy(self, value: Any, reused: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        pieces = value.reshape(-1).split(_CHUNK_BYTES // value.itemsize)
        if not isinstance(reused, _HostCopy) or reused.shape != value.shape:
            reused = _HostCopy(value.shape, [torch.empty_like(x, device="cpu", pin_memory=x.is_cuda) for x in pieces])
        for chunk, piece in zip(reused.chunks, pieces, strict=True):
            chunk.copy_(piece, non_blocking=True)
            self._copier.stream.synchronize()
        return reused

    @contextmanager
    def changing(self, step: int, states: Callable[[], dict[str, State]], keeps_previous: bool) -> Iterator[None]:
        """Wraps an update, after which the live state stands for `step`. An emergency save waits for it."""
        with self.lock:
            self._steps = {}  # The older copy leaves its memory to the new one.
            if keeps_previous:
                self._steps = {previous: _cloned(states()) for previous in self._live}
            self._live = {}
            yield
            self._live = {step: states}

    def emergency_save(
        self, file_of: Callable[[int], Path], write: Callable[[Path, int, dict[str, State]], None]
    ) -> None:
        """Writes every snapshot, with no collective. Of ranks with the same shards, the first writes their file."""
        with self.lock:
            live = {step: states() for step, states in self._live.items()}
            for step, states in sorted((self._steps | live).items(), reverse=True):
                file = file_of(step)
                file.parent.mkdir(parents=True, exist_ok=True)
                with FileLock(file.with_suffix(".lock")):
                    if not file.exists():
                        write(file, step, {name: _whole(state) for name, state in states.items()})


def _cloned(states: Mapping[str, State]) -> dict[str, State]:
    copies = {name: dict(state) for name, state in states.items()}
    places = [(state, key) for state in copies.values() for key, value in state.items() if isinstance(value, Tensor)]
    originals = [state[key] for state, key in places]
    for state, key in places:
        state[key] = torch.empty_like(state[key])
    if places:
        torch._foreach_copy_([state[key] for state, key in places], originals)
    return copies


def _whole(state: State) -> State:
    """Joins each tensor's chunks in place, so that they are freed one tensor at a time."""
    for key, value in state.items():
        if isinstance(value, _HostCopy):
            state[key] = torch.cat(value.chunks).view(value.shape)
    return state
