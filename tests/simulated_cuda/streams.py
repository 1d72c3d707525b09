"""Streams and events. All work is done at once, but vector clocks tell whether CUDA would have kept its order."""

import contextlib
import functools
import threading
import time
import weakref

import torch

from tests.simulated_cuda import record

native = torch.ops.simulated_cuda
_lock = threading.RLock()


class Clock(dict):
    """For each stream, how many of its operations are known to have finished."""

    def __missing__(self, stream):
        return 0

    def join(self, other):
        with _lock:
            self.update({stream: count for stream, count in other.items() if count > self[stream]})

    def includes(self, other):
        with _lock:
            return all(count <= self[stream] for stream, count in other.items())


class _Thread(threading.local):
    def __init__(self):
        self.stream = None
        self.has_polled = Clock()
        """What a poll finds orders this thread's work only. Otherwise a watchdog's polls would hide races."""


_thread = _Thread()
_synchronized = Clock()
_accesses = weakref.WeakKeyDictionary()
"""For each storage, the latest read and the latest write on each stream."""
_downloads = []
"""The copies to pinned memory that the host has not waited for."""
sync_debug_mode = "default"


def _wait_for(clock, what, known):
    """The host waits until the work of `clock` is done, and adds it to what is `known` to be."""
    is_recorded = threading.current_thread() in record.records or torch._C._current_graph_task_id() >= 0
    if is_recorded and not (_synchronized.includes(clock) or _thread.has_polled.includes(clock)):
        record.note("syncs", what)
    with _lock:
        known.join(clock)
        for download in list(_downloads):
            when, finish = download
            if clock.includes(when):
                _downloads.remove(download)
                finish()


def synchronize(what, device=None):
    """An operation waits for its stream."""
    if sync_debug_mode == "error":
        raise RuntimeError(f"called a synchronizing CUDA operation: {what}")
    _wait_for(current_stream(device).clock, what, _synchronized)


def delay_download(target, device):
    """Hides a copy into pinned memory until the host has waited for it."""
    values = target.clone()
    target.fill_(torch.nan if target.is_floating_point() else 1)
    with _lock:
        _downloads.append((Clock(current_stream(device).clock), lambda: target.data.copy_(values)))


class Event(torch.Event):
    def __new__(cls, *_, **__):
        return super().__new__(cls, "cpu")

    def __init__(self, *_, **__):
        self.clock = Clock()

    def record(self, stream=None):
        self.clock = Clock((stream or current_stream()).clock)
        self.time = time.perf_counter()

    def elapsed_time(self, end):
        return 1e3 * (end.time - self.time)

    def query(self):
        _wait_for(self.clock, "Event.query", _thread.has_polled)
        return True

    def synchronize(self):
        _wait_for(self.clock, "Event.synchronize", _synchronized)


class Stream(torch.Stream):
    def __new__(cls, device=None):
        return super().__new__(cls, "cpu")

    def __init__(self, device=None):
        self._device = torch.device("cuda", index_of(device))
        self._key = object()
        self.clock = Clock()

    @property
    def device(self):
        return self._device

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.clock.join(event.clock)

    def synchronize(self):
        self.record_event().synchronize()

    def enqueue(self, name, reads, writes):
        """Raises if another stream has touched the same storage, one of the two writes, and nothing orders them."""
        with _lock:
            self.clock.join(_synchronized)
            self.clock.join(_thread.has_polled)
            self.clock[self._key] += 1
            for tensors, is_write in (reads, False), (writes, True):
                for tensor in tensors:
                    earlier = _accesses.setdefault(tensor.untyped_storage(), {})
                    for (stream, was_write), (count, other) in earlier.items():
                        if (is_write or was_write) and count > self.clock[stream]:
                            raise RuntimeError(f"{name} races with {other} on another stream")
                    earlier[self._key, is_write] = self.clock[self._key], name


def index_of(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return native.current_device() if index is None else index


_default_streams = functools.cache(Stream)


def default_stream(device=None):
    return _default_streams(index_of(device))


def current_stream(device=None):
    return _thread.stream or default_stream(device)


@contextlib.contextmanager
def stream(chosen):
    before, _thread.stream = _thread.stream, chosen
    native.set_device(chosen.device.index)
    try:
        yield
    finally:
        _thread.stream = before
