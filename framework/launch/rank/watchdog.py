"""The watchdog in each rank's process, and the messages between it and the launcher's `RankMonitor`."""

import contextlib
import enum
import os
import signal
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from types import FrameType, ModuleType
from typing import NoReturn

from framework.errors import Terminated
from framework.protocol.job import Interruption
from framework.system import backlog
from framework.system.terminal import print_warning

GRACE_S = 6.0
"""How long the leader gets to close its callbacks, after a failure."""
_HEARTBEAT_S = 0.25
_STALLED_S = 1.0
"""A device that takes so long over its queue is taken to be waiting for a peer."""
_UNWIND = signal.SIGRTMIN
"""A signal that no scheduler sends."""


class Cause(enum.StrEnum):
    """The kind of a rank's failure, which decides whether state is saved and whether the ranks restart."""

    FAULT = "fault"
    """A rank died, froze or raised. The state of the others is intact."""
    MISTAKE = "mistake"
    """A `UserError`."""
    STORAGE = "storage"
    """A disk is full, which neither an emergency checkpoint nor a restart with fewer replicas would fix."""
    BAD_STATE = "bad state"
    # The rest arise only between sites that are started separately. See the errors of the same names.
    OUTAGE = "outage"
    PEER_GONE = "peer gone"
    EDGE_RESTARTED = "edge restarted"
    DISMISSED = "dismissed"
    INTERRUPTED = "interrupted"
    RESHAPED = "reshaped"
    RECONFIGURED = "reconfigured"


# Failure times that sort before all real ones.
SILENT = 0.0  # The rank died or froze.
ABSENT = 0.5  # It vanished with its launcher.
STUCK = 1.0  # It kept the others waiting.


@dataclass(frozen=True, order=True)
class Failure:
    """One rank's failure. Failures sort by time, and the earliest is the root cause of the others."""

    time: float
    rank: int
    description: str
    traceback: str = ""
    cause: Cause = Cause.FAULT
    may_be_timeout: bool = False
    """Whether it may be a wait that timed out, in which case a stuck peer is the real cause."""
    replicas: int = 0
    """The other site's data-parallel size, for `Cause.RESHAPED`."""


@dataclass(frozen=True)
class Heartbeat:
    location: str | None
    """Where the rank's main thread is, unless it is waiting for a peer."""
    signal: str | None
    """The stop signal that this rank has received, if any."""


@dataclass(frozen=True)
class Hello:
    """Tells the launcher that the other site has connected, and whether it will return for another job."""

    comes_back: bool


@dataclass(frozen=True)
class Stop:
    """Tells the root of a site to finish the step, save and exit. The leader sends it back once it has."""

    interruption: Interruption


@dataclass(frozen=True)
class Abort:
    """Tells a rank to exit now, after an emergency checkpoint if one is asked for."""

    emergency_save: bool


@dataclass(frozen=True)
class Unwritten:
    """Hands the launcher what a full disk has kept an exiting rank from writing."""

    writes: dict[Path, backlog.PendingWrite]


@dataclass
class _StallTimer:
    """Counts how long a rank's device has finished nothing."""

    rank: int
    timeout_s: float
    seconds: float = 0.0
    _ticked: float = field(default_factory=time.monotonic)

    def tick(self) -> Failure | None:
        """Returns a failure once the stall times out. A long gap between ticks is a suspension, and counts little."""
        self.seconds += min(time.monotonic() - self._ticked, 2 * _HEARTBEAT_S)
        self._ticked = time.monotonic()
        if self.seconds <= max(self.timeout_s, _STALLED_S):
            return None
        stalled = f"timed out: its GPU has finished nothing for {self.timeout_s:g} s."
        advice = "If a step is merely slow, raise trainer.timeout_s."
        return Failure(time.time(), self.rank, f"{stalled} {advice}", may_be_timeout=True)


class Watchdog:
    """Sends a rank's heartbeats and obeys the launcher, on a thread that runs while the rank waits for a dead peer."""

    def __init__(self, pipe: Connection) -> None:
        self.interruption: Interruption | None = None
        self.emergency_save: Callable[[], None] = lambda: None
        self.on_stop: Callable[[], None] = lambda: None
        self.communication_modules: Sequence[ModuleType] = ()
        """A main thread that is inside one of these modules or packages is waiting for a peer, and is not stuck."""
        self._pipe = pipe
        self._aborted = threading.Event()
        self._sending = threading.Lock()
        self._exiting = threading.Lock()
        self._signal: str | None = None
        self._unwinds = False
        self._stall: _StallTimer | None = None
        for number in signal.SIGINT, signal.SIGHUP:  # What the terminal sends reaches the launcher too.
            signal.signal(number, signal.SIG_IGN)
        for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2:
            signal.signal(number, self._record_signal)
            signal.siginterrupt(number, False)
        threading.Thread(target=self._serve, name="watchdog", daemon=True).start()

    @contextlib.contextmanager
    def unwinding(self) -> Iterator[None]:
        """Makes an abort raise within the block, so that the leader closes its callbacks, unless it already is."""

        def unwind(number: int, frame: object) -> None:
            if self._unwinds and sys.exception() is None:
                raise Terminated

        signal.signal(_UNWIND, unwind)
        self._unwinds = True
        try:
            yield
        finally:
            self._unwinds = False

    def watch_device(self, synchronize: Callable[[], None], rank: int, timeout_s: float) -> None:
        """Times out a stalled GPU. Under NCCL, a dead or stuck peer raises nothing, and the host blocks at any line."""
        stall = _StallTimer(rank, timeout_s)
        self._stall = stall

        def watch() -> None:
            with contextlib.suppress(RuntimeError):  # The main thread gets the device's error too.
                while True:
                    synchronize()
                    stall.seconds = 0.0
                    time.sleep(_HEARTBEAT_S)

        threading.Thread(target=watch, name="device", daemon=True).start()

    def is_communicating(self, frame: FrameType) -> bool:
        module = f"{frame.f_globals.get('__name__')}."
        return any(module.startswith(f"{each.__name__}.") for each in self.communication_modules)

    def hello(self, comes_back: bool) -> None:
        self.send(Hello(comes_back))

    def end(self, failure: Failure | None) -> NoReturn:
        """Exits the process. After a failure, it first waits for the launcher's `Abort`, and any emergency save."""
        sys.stdout.flush()
        sys.stderr.flush()
        if failure:
            self.send(failure)
            self._aborted.wait()
        self._exit(1 if failure else 0)

    def _exit(self, code: int) -> NoReturn:
        with self._exiting:
            if writes := backlog.take():
                self.send(Unwritten(writes))
            _remove_temporary_folders()
            os._exit(code)  # Other threads may be blocked on peers that will never answer.

    def _serve(self) -> None:
        with contextlib.suppress(EOFError, OSError):  # The launcher is gone.
            while True:
                self._send_heartbeat()
                match self._pipe.recv() if self._pipe.poll(_HEARTBEAT_S) else None:
                    case Stop(interruption):
                        self.interruption = interruption
                        self.on_stop()
                    case Abort(emergency_save):
                        threading.Thread(target=self._abort, args=(emergency_save,), name="abort", daemon=True).start()
        os._exit(1)

    def _send_heartbeat(self) -> None:
        stall = self._stall
        self.send(Heartbeat(None if stall and stall.seconds > _STALLED_S else self._location(), self._signal))
        if failure := stall.tick() if stall else None:
            self.send(failure)

    def _abort(self, emergency_save: bool) -> None:
        try:
            if emergency_save:
                self.emergency_save()
        except Exception as error:
            print_warning(f"The emergency checkpoint failed, so the run will fall back: {error}")
        finally:
            self._aborted.set()
            if self._unwinds:
                self._unwind_main_thread()
            self._exit(1)

    def _unwind_main_thread(self) -> None:
        """Signals the main thread throughout the grace period, since a signal is lost inside an `except` block.

        The main thread ends the process once it has unwound. In a collective that waits for a dead peer, it never does.
        """
        for _ in range(round(GRACE_S / _HEARTBEAT_S)):
            signal.pthread_kill(threading.main_thread().ident or 0, _UNWIND)
            time.sleep(_HEARTBEAT_S)

    def send(self, message: Heartbeat | Hello | Stop | Failure | Unwritten) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._pipe.send(message)

    def _record_signal(self, number: int, frame: object) -> None:
        self._signal = signal.Signals(number).name

    def _location(self) -> str | None:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        return None if self.is_communicating(frame) else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _remove_temporary_folders() -> None:
    """Libraries such as W&B leave theirs to the interpreter's exit, which a rank skips."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        alive = finalizer.peek()
        if alive and isinstance(alive[0], tempfile.TemporaryDirectory):
            with contextlib.suppress(OSError):
                alive[0].cleanup()
