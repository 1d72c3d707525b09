"""The ranks' processes, as their launcher sees them."""

import atexit
import contextlib
import functools
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

from framework.launch.process import RankSpec, run_rank
from framework.launch.signals import handling_stops
from framework.launch.watchdog import SILENT, Abort, Failure, Heartbeat, Hello, Stop

_MALLOC = (
    # glibc hands large blocks back to the kernel as soon as they are freed, and every fresh page costs a fault.
    # A step needs the same blocks as the one before, so we keep them.
    *("mmap_max=0", f"trim_threshold={1 << 60}"),
    # Aligning a tensor leaves slivers on both sides. Cached, they keep freed tensors from ever merging.
    *("tcache_count=0", "mxfast=0"),
)
_LONGEST_LOOK_S = 1.0
"""A longer gap between two looks means that the launcher was suspended, and its ranks with it."""


@functools.cache
def start_fork_server() -> None:
    """Starts the server that imports torch and Megatron once, and forks every rank of every job."""
    multiprocessing.set_forkserver_preload(["framework.launch.preload"])
    # A signal often reaches the whole process group. These helpers leave it to the launcher.
    for helper in multiprocessing.resource_tracker, multiprocessing.forkserver:
        with handling_stops(signal.SIG_IGN), _tuned_allocator():
            helper.ensure_running()
    # Left alone, the server would outlive us for as long as it takes to import or unload torch.
    server = multiprocessing.forkserver._forkserver._forkserver_pid  # type: ignore[attr-defined]
    atexit.register(_kill, server)


class Child:
    def __init__(self, spec: RankSpec) -> None:
        context = multiprocessing.get_context("forkserver")
        self.rank, (self.pipe, theirs) = spec.rank, context.Pipe()
        handed = theirs, Connection(os.dup(1)), Connection(os.dup(2))
        self.process = context.Process(target=run_rank, args=(spec, *handed), name=f"rank-{self.rank}")
        self.process.start()
        for connection in handed:
            connection.close()
        self.failure: Failure | None = None
        self.hellos: set[bool] = set()
        self.heartbeat = Heartbeat(None, None)
        self.silent_s = 0.0
        self._looked = self._moved = time.monotonic()

    @property
    def stuck_s(self) -> float:
        """For how long it has been at one line of code, without waiting for a peer."""
        return time.monotonic() - self._moved if self.heartbeat.place else 0.0

    def listen(self) -> bool:
        """Takes in what it has said. Returns whether it is still running."""
        code = self.process.exitcode  # A rank reports before it exits, so look in the pipe after this.
        self.silent_s += min(time.monotonic() - self._looked, _LONGEST_LOOK_S)
        self._looked = time.monotonic()
        with contextlib.suppress(EOFError, OSError):
            while self.pipe.poll():
                message, self.silent_s = self.pipe.recv(), 0.0
                if isinstance(message, Failure):
                    self.failure = self.failure or message
                elif isinstance(message, Hello):
                    self.hellos.add(message.comes_back)
                elif message != self.heartbeat:
                    self.heartbeat, self._moved = message, self._looked
        if code and not self.failure:
            hint = " The machine may be out of memory: try a lower parallelism.microbatch_tokens." * (
                code == -signal.SIGKILL
            )
            how = f"exited with code {code}." if code > 0 else f"was killed by {signal.Signals(-code).name}.{hint}"
            self.failure = Failure(SILENT, self.rank, how)
        return code is None

    def tell(self, message: Stop | Abort) -> None:
        with contextlib.suppress(OSError):
            self.pipe.send(message)


@contextlib.contextmanager
def _tuned_allocator() -> Iterator[None]:
    """For processes that start meanwhile. Tunables that the user has set come last, and so win."""
    own = os.environ.get("GLIBC_TUNABLES")
    os.environ["GLIBC_TUNABLES"] = ":".join([*(f"glibc.malloc.{tunable}" for tunable in _MALLOC), *filter(None, [own])])
    try:
        yield
    finally:
        del os.environ["GLIBC_TUNABLES"]
        os.environ.update({} if own is None else {"GLIBC_TUNABLES": own})


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
