"""What the simulated GPU was asked to do that costs a real one time."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Record:
    launches: list[str] = field(default_factory=list)
    syncs: list[str] = field(default_factory=list)
    """The times that the recording thread, or its backward pass, waited for work that was still queued."""
    compilations: list[str] = field(default_factory=list)
    slow_paths: list[str] = field(default_factory=list)
    """Misaligned matmuls, and copies that cannot run in the background."""


records: dict[threading.Thread, Record] = {}


@contextmanager
def recording():
    records[threading.current_thread()] = record = Record()
    try:
        yield record
    finally:
        del records[threading.current_thread()]


def note(kind, what):
    for record in list(records.values()):
        getattr(record, kind).append(what)
