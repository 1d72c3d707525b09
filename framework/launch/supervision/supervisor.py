"""Supervises one set of ranks: starts them, detects dead ones, forwards stop requests, and aborts all on a failure."""

import os
import time
from collections.abc import Callable
from dataclasses import astuple, replace
from multiprocessing.connection import wait

from framework.launch.cluster.launcher_group import LauncherGroup, StoreLost
from framework.launch.rank.process import RankSpec
from framework.launch.rank.watchdog import ABSENT, GRACE_S, SILENT, STUCK, Abort, Cause, Failure, Stop
from framework.launch.supervision.rank_monitor import RankMonitor
from framework.protocol.job import Interruption, InterruptionCheck, RankJob
from framework.runs.folder import RunFolder
from framework.system import backlog
from framework.trainer.job import Job

_FROZEN_FRACTION = 0.7
"""A rank that is silent for this part of `trainer.timeout_s` is frozen. It is named before its peers time out."""
_STOPPING_SILENCE_S = 8.0
"""The limit for a launcher once a stop is requested: torchrun requests one when a worker dies, and kills soon after."""
_SETTLE_S, _ROLL_CALL_S = 0.3, 2.0
_STATE_IS_SOUND = Cause.FAULT, Cause.OUTAGE, Cause.PEER_GONE, Cause.EDGE_RESTARTED


class Supervisor:
    """Runs this launcher's ranks once. What concerns the whole job is posted as a notice to all launchers."""

    def __init__(
        self,
        ranks: RankJob,
        job: Job | None,
        folder: RunFolder,
        launchers: LauncherGroup,
        interruption: InterruptionCheck,
    ) -> None:
        self._ranks, self._job, self._launchers, self._interruption = ranks, job, launchers, interruption
        self._folder = folder
        self._timeout_s, self._first = ranks.settings.trainer.timeout_s, ranks.started[0]
        self._monitors: list[RankMonitor] = []
        self._posted: set[object] = set()

    def run(self, started: Callable[[dict[int, int]], None]) -> Failure | None:
        """Runs the ranks until none is left, and returns the root cause of any failure. `started` gets their pids."""
        with self._launchers.rendezvous(self._timeout_s) as rendezvous:
            try:
                for rank in self._launchers.ours(self._ranks.started):
                    in_cloud = self._ranks.placement.grid.site(rank) == "cloud"
                    ranks = replace(self._ranks, noise_key="") if in_cloud else self._ranks
                    job = None if rank else self._job
                    unwritten = backlog.take(self._folder.path) if rank == self._first else {}
                    spec = RankSpec(rank, ranks, job, self._folder, rendezvous, dict(os.environ), unwritten)
                    self._monitors.append(RankMonitor(spec))
                started({monitor.rank: monitor.process.pid or 0 for monitor in self._monitors})
                try:
                    failure = self._watch()
                except StoreLost as error:
                    if not self._ranks.saves_on_failure and self._stop_alone():
                        return None
                    failure = Failure(SILENT, self._first + self._launchers.rank, f"has lost the others: {error}")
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

    def _watch(self) -> Failure | None:
        launchers = self._launchers
        while len(launchers.notices("ended")) < len(self._ranks.started):
            wait([monitor.process.sentinel for monitor in self._detect_dead_ranks()], timeout=0.1)
            if (stops := launchers.notices("stop")) and launchers.is_leader:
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
        if stop := self._interruption() or next(signals, None):
            self._post_once("stop", stop)
        return running

    def _find_root_cause(self) -> Failure:
        """Returns the failure that caused the others. The first report often comes from a peer of the failed rank."""
        time.sleep(_SETTLE_S)
        running, first = self._detect_dead_ranks(), self._failures()[0]
        for monitor in running:
            if first.may_be_timeout and monitor.stuck_s > self._timeout_s / 2:
                stuck = f"has been at {monitor.heartbeat.location} for {monitor.stuck_s:.0f} s."
                advice = "The others timed out. If it is merely slow, raise trainer.timeout_s."
                self._post_failure(Failure(STUCK, monitor.rank, f"{stuck} {advice}"))
        self._launchers.post("present", self._launchers.rank)
        launchers, deadline = set(range(self._launchers.world_size or 1)), time.monotonic() + _ROLL_CALL_S
        while (absent := launchers - set(self._launchers.notices("present"))) and time.monotonic() < deadline:
            time.sleep(0.05)
        missing = [Failure(ABSENT, self._first + rank, "is gone, and so is its launcher.") for rank in absent]
        return min(self._failures() + missing)

    def _stop_alone(self) -> bool:
        """Has the ranks save and stop, with no word to the other launchers. Returns whether this one's rank did."""
        (monitor,), deadline = self._monitors, time.monotonic() + self._timeout_s
        monitor.send(Stop(self._interruption() or Interruption.TORCHRUN))
        while monitor.poll() and not monitor.failure and time.monotonic() < deadline:
            wait([monitor.process.sentinel], timeout=0.1)
        return monitor.process.exitcode == 0

    def _abort(self, failure: Failure) -> None:
        """Ends the surviving ranks, after an emergency checkpoint where their state is sound."""
        emergency_save = self._ranks.saves_on_failure and failure.cause in _STATE_IS_SOUND
        for monitor in self._monitors:
            monitor.send(Abort(emergency_save))
        deadline = time.monotonic() + GRACE_S + emergency_save * self._timeout_s
        while time.monotonic() < deadline:
            if not (running := [monitor for monitor in self._monitors if monitor.poll()]):
                return
            for monitor in running:
                if monitor.silent_s > max(GRACE_S, emergency_save * _FROZEN_FRACTION * self._timeout_s):
                    monitor.process.kill()
            wait([monitor.process.sentinel for monitor in running], timeout=0.1)

    def _failures(self) -> list[Failure]:
        return sorted(Failure(*notice) for notice in self._launchers.notices("failed"))

    def _post_failure(self, failure: Failure) -> None:
        self._post_once("failed", astuple(failure))

    def _post_once(self, topic: str, notice: object) -> None:
        if (topic, notice) not in self._posted:
            self._posted.add((topic, notice))
            self._launchers.post(topic, notice)
