"""The fork server from which every rank's process is started, and its allocator settings."""

import atexit
import contextlib
import functools
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
from collections.abc import Iterator

from framework.launch.cluster.signals import handling_stops

_MALLOC = (
    # glibc hands large blocks back to the kernel as soon as they are freed, and every fresh page costs a fault.
    # A step needs the same blocks as the one before, so we keep them.
    f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 60}:"
    # Aligning a tensor leaves slivers on both sides. Cached, they keep freed tensors from ever merging.
    "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
)


@functools.cache
def start_fork_server(with_transformers: bool = False) -> None:
    """Starts the server that imports torch and Megatron once, and forks every rank of every job, unless it runs."""
    more = ["framework.launch.rank.preload_transformers"] if with_transformers else []
    multiprocessing.set_forkserver_preload(["framework.launch.rank.preload", *more])
    # A signal often reaches the whole process group. These helpers leave it to the launcher.
    for helper in multiprocessing.resource_tracker, multiprocessing.forkserver:
        with handling_stops(signal.SIG_IGN), _tuned_allocator():
            helper.ensure_running()
    # Left alone, the server would outlive us for as long as it takes to import or unload torch.
    server = multiprocessing.forkserver._forkserver._forkserver_pid  # type: ignore[attr-defined]
    atexit.register(_kill, server)


def use_expandable_segments() -> None:
    """Microbatches change their size at each step, which would fragment a nearly full GPU. The user's setting wins."""
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


@contextlib.contextmanager
def _tuned_allocator() -> Iterator[None]:
    """Sets glibc's malloc tunables for processes started in the block. The user's own come last, and so win."""
    own = os.environ.get("GLIBC_TUNABLES")
    os.environ["GLIBC_TUNABLES"] = f"{_MALLOC}:{own}" if own else _MALLOC
    try:
        yield
    finally:
        del os.environ["GLIBC_TUNABLES"]
        if own is not None:
            os.environ["GLIBC_TUNABLES"] = own


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
