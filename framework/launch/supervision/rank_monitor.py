"""The launcher's view of one rank's process. This is where a dead or frozen rank is noticed."""

import contextlib
import multiprocessing
import os
import signal
import time
from multiprocessing.connection import Connection

from framework.launch.rank.main_module import Definitions
from framework.launch.rank.process import RankSpec, run_rank
from framework.launch.rank.watchdog import SILENT, Abort, Failure, Heartbeat, Hello, Stop, Unwritten
from framework.protocol.job import Interruption
from framework.system import backlog

_MAX_POLL_GAP_S = 1.0
"""A longer gap between two polls means that the launcher was suspended, and its ranks with it."""


class RankMonitor:
    """Starts one rank's process, and tracks its exit code and the heartbeats of its `Watchdog`."""

    def __init__(self, spec: RankSpec, definitions: Definitions) -> None:
        context = multiprocessing.get_context("forkserver")
        self.rank = spec.rank
        self.pipe, theirs = context.Pipe()
        inherited = theirs, Connection(os.dup(1)), Connection(os.dup(2))
        self.process = context.Process(target=run_rank, args=(definitions, spec, *inherited), name=f"rank-{self.rank}")
        with definitions.as_main():
            self.process.start()
        for connection in inherited:
            connection.close()
        self.failure: Failure | None = None
        self.stopped_for: Interruption | None = None
        self.hellos: set[bool] = set()
        self.heartbeat = Heartbeat(None, None)
        self.silent_s = 0.0
        self._polled = time.monotonic()
        self._moved = self._polled

    @property
    def stuck_s(self) -> float:
        """How long the rank has been at one line of code, without waiting for a peer."""
        return time.monotonic() - self._moved if self.heartbeat.location else 0.0

    def poll(self) -> bool:
        """Reads the rank's messages and its exit code. Returns whether it is still running."""
        code = self.process.exitcode  # A rank reports before it exits, so read the pipe after this.
        self.silent_s += min(time.monotonic() - self._polled, _MAX_POLL_GAP_S)
        self._polled = time.monotonic()
        with contextlib.suppress(EOFError, OSError):
            while self.pipe.poll():
                message = self.pipe.recv()
                self.silent_s = 0.0
                if isinstance(message, Failure):
                    self.failure = self.failure or message
                elif isinstance(message, Hello):
                    self.hellos.add(message.comes_back)
                elif isinstance(message, Stop):
                    self.stopped_for = message.interruption
                elif isinstance(message, Unwritten):
                    backlog.adopt(message.writes)
                elif message != self.heartbeat:
                    self.heartbeat = message
                    self._moved = self._polled
        if code and not self.failure:
            self.failure = Failure(SILENT, self.rank, _describe_death(code))
        return code is None

    def kill_if_frozen(self, limit_s: float) -> None:
        if self.silent_s > limit_s:
            self.failure = Failure(SILENT, self.rank, f"is frozen: it sent no heartbeat for {self.silent_s:.0f} s.")
            self.process.kill()

    def send(self, message: Stop | Abort) -> None:
        with contextlib.suppress(OSError):
            self.pipe.send(message)


def _describe_death(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL. The machine may be out of memory: try a lower parallelism.microbatch_tokens."
    return f"exited with code {code}." if code > 0 else f"was killed by {signal.Signals(-code).name}."
