"""Supervises one set of ranks: starts them, detects dead ones, forwards stop requests, and aborts all on a failure."""

import os
import socket
import time
from dataclasses import astuple, dataclass, replace
from multiprocessing.connection import wait

from framework.launch.cluster.launcher_group import LauncherGroup, StoreLost
from framework.launch.rank.main_module import Definitions
from framework.launch.rank.process import RankSpec
from framework.launch.rank.watchdog import ABSENT, GRACE_S, SILENT, STUCK, Abort, Cause, Failure, Stop
from framework.launch.supervision.rank_monitor import RankMonitor
from framework.protocol.job import Interruption, InterruptionCheck, RankJob
from framework.runs.folder import RunFolder
from framework.runs.schemas import RankInfo
from framework.system import backlog
from framework.trainer.job import Job

_FROZEN_FRACTION = 0.7
"""A rank that is silent for this part of `trainer.timeout_s` is frozen. It is named before its peers time out."""
_STOPPING_SILENCE_S = 8.0
"""The limit for a launcher once a stop is requested: torchrun requests one when a worker dies, and kills soon after."""
_SETTLE_S = 0.3
_ROLL_CALL_S = 2.0
_STATE_IS_INTACT = Cause.FAULT, Cause.OUTAGE, Cause.PEER_GONE, Cause.EDGE_RESTARTED


@dataclass
class Supervisor:
    """Runs this launcher's ranks once. What concerns the whole job is posted as a notice to all launchers."""

    ranks: RankJob
    job: Job | None
    folder: RunFolder
    launchers: LauncherGroup
    interruption: InterruptionCheck
    definitions: Definitions

    def __post_init__(self) -> None:
        self._timeout_s = self.ranks.settings.trainer.timeout_s
        self._first = self.ranks.started[0]
        self._monitors: list[RankMonitor] = []
        self._posted: set[object] = set()

    def run(self) -> Failure | None:
        """Runs the ranks until none is left, and returns the root cause of any failure."""
        with self.launchers.rendezvous(self._timeout_s) as rendezvous:
            try:
                for rank in self.launchers.ours(self.ranks.started):
                    in_cloud = self.ranks.placement.grid.site(rank) == "cloud"
                    ranks = replace(self.ranks, noise_key="") if in_cloud else self.ranks
                    job = None if rank else self.job
                    unwritten = backlog.take(self.folder.path) if rank == self._first else {}
                    spec = RankSpec(rank, ranks, job, self.folder, rendezvous, dict(os.environ), unwritten)
                    self._monitors.append(RankMonitor(spec, self.definitions))
                if self.ranks.settings.link.site == "cloud":
                    self._write_ranks()
                try:
                    failure = self._watch()
                except StoreLost as error:
                    if not self.ranks.saves_on_failure and self._stop_alone():
                        return None
                    failure = Failure(SILENT, self._first + self.launchers.rank, f"has lost the others: {error}")
                if failure:
                    self._abort(failure)
                return failure
            finally:
                for monitor in self._monitors:
                    monitor.process.kill()
                for monitor in self._monitors:
                    monitor.process.join()
                    monitor.poll()
                    monitor.pipe.close()

    def _write_ranks(self) -> None:
        """Writes the ranks.json of a cloud that is started separately. Elsewhere, the leader writes it."""
        host = socket.gethostname()
        precision = self.ranks.settings.precision.name
        own = [
            RankInfo("cloud", each.rank, host, each.process.pid or 0, precision)._asdict() for each in self._monitors
        ]
        everyone = [rank for theirs in self.launchers.all_gather(own) for rank in theirs]
        if self.launchers.is_leader:
            self.folder.write_ranks(everyone)

    def _watch(self) -> Failure | None:
        launchers = self.launchers
        while len(launchers.notices("ended")) < len(self.ranks.started):
            wait([monitor.process.sentinel for monitor in self._detect_dead_ranks()], timeout=0.1)
            stops = launchers.notices("stop")
            if stops and launchers.is_leader:
                self._monitors[0].send(Stop(Interruption(stops[0])))
            limit_s = min(_FROZEN_FRACTION * self._timeout_s, _STOPPING_SILENCE_S if stops else self._timeout_s)
            if (neighbor := launchers.silent_neighbor(limit_s)) is not None:
                gone = f"is gone: its launcher sent no heartbeat for {limit_s:.3g} s."
                self._post_failure(Failure(SILENT, self._first + neighbor, gone))
            if launchers.notices("failed"):
                return self._find_root_cause()
        return None

    def _detect_dead_ranks(self) -> list[RankMonitor]:
        """Posts each rank's failure, exit or stop signal, and returns the ranks that are still running."""
        running = [monitor for monitor in self._monitors if monitor.poll()]
        for monitor in self._monitors:
            if monitor in running:
                monitor.kill_if_frozen(_FROZEN_FRACTION * self._timeout_s)
            for comes_back in monitor.hellos:
                self._post_once("hello", comes_back)
            if monitor.stopped_for:
                self._post_once("stopped", monitor.stopped_for)
            if monitor.failure:
                self._post_failure(monitor.failure)
            elif monitor not in running:
                self._post_once("ended", monitor.rank)
        signals = (Interruption(monitor.heartbeat.signal) for monitor in self._monitors if monitor.heartbeat.signal)
        if stop := self.interruption() or next(signals, None):
            self._post_once("stop", stop)
        return running

    def _find_root_cause(self) -> Failure:
        """Returns the failure that caused the others. The first report often comes from a peer of the failed rank."""
        time.sleep(_SETTLE_S)
        running = self._detect_dead_ranks()
        first = self._failures()[0]
        for monitor in running:
            if first.may_be_timeout and monitor.stuck_s > self._timeout_s / 2:
                stuck = f"has been at {monitor.heartbeat.location} for {monitor.stuck_s:.0f} s."
                advice = "The others timed out. If it is merely slow, raise trainer.timeout_s."
                self._post_failure(Failure(STUCK, monitor.rank, f"{stuck} {advice}"))
        self.launchers.post("present", self.launchers.rank)
        absent = set(range(self.launchers.world_size or 1))
        deadline = time.monotonic() + _ROLL_CALL_S
        while absent and time.monotonic() < deadline:
            time.sleep(0.05)
            absent -= set(self.launchers.notices("present"))
        missing = [Failure(ABSENT, self._first + rank, "is gone, and so is its launcher.") for rank in absent]
        return min(self._failures() + missing)

    def _stop_alone(self) -> bool:
        """Tells this launcher's rank to save and stop, without the other launchers. Returns whether it did."""
        (monitor,) = self._monitors
        deadline = time.monotonic() + self._timeout_s
        monitor.send(Stop(self.interruption() or Interruption.TORCHRUN))
        while monitor.poll() and not monitor.failure and time.monotonic() < deadline:
            wait([monitor.process.sentinel], timeout=0.1)
        return monitor.process.exitcode == 0

    def _abort(self, failure: Failure) -> None:
        """Ends the surviving ranks, after an emergency checkpoint where their state is intact."""
        emergency_save = self.ranks.saves_on_failure and failure.cause in _STATE_IS_INTACT
        for monitor in self._monitors:
            monitor.send(Abort(emergency_save))
        saving_s = self._timeout_s if emergency_save else 0
        deadline = time.monotonic() + GRACE_S + saving_s
        while time.monotonic() < deadline:
            if not (running := [monitor for monitor in self._monitors if monitor.poll()]):
                return
            for monitor in running:
                if monitor.silent_s > max(GRACE_S, _FROZEN_FRACTION * saving_s):
                    monitor.process.kill()
            wait([monitor.process.sentinel for monitor in running], timeout=0.1)

    def _failures(self) -> list[Failure]:
        return sorted(Failure(*notice) for notice in self.launchers.notices("failed"))

    def _post_failure(self, failure: Failure) -> None:
        self._post_once("failed", astuple(failure))

    def _post_once(self, topic: str, notice: object) -> None:
        if (topic, notice) not in self._posted:
            self._posted.add((topic, notice))
            self.launchers.post(topic, notice)
