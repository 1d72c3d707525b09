"""Starts this launcher's ranks, passes on a request to stop, and ends them all as soon as any rank fails."""

import os
import re
import time
from collections.abc import Callable
from dataclasses import astuple, replace
from multiprocessing.connection import wait

from framework.errors import RunFailed
from framework.launch.children import Child
from framework.launch.launcher_group import LauncherGroup
from framework.launch.process import RankSpec
from framework.launch.signals import stop_reason
from framework.launch.watchdog import ABSENT, GRACE_S, SILENT, STUCK, Abort, Cause, Failure, Stop
from framework.protocol.job import RankJob
from framework.trainer.job import Job

_FROZEN_SHARE = 0.7
"""Of `trainer.timeout_s`. A rank that is silent for so long is named before its peers' waits run out."""
_HURRIED_S = 8.0
"""The same for a launcher, once a stop is asked for: torchrun asks when one has died, and kills soon after."""
_ECHOES_S, _ROLL_CALL_S = 0.3, 2.0
_TIMED_OUT = re.compile("time(d )?out|sent nothing", re.IGNORECASE)


class Supervisor:
    """For one set of ranks. All that concerns the whole job goes through the crew's notices."""

    def __init__(
        self, ranks: RankJob, job: Job | None, launchers: LauncherGroup, stop_reason: Callable[[], str | None]
    ) -> None:
        self._ranks, self._job, self._launchers, self._stop_reason = ranks, job, launchers, stop_reason
        self._timeout_s, self._first = ranks.settings.trainer.timeout_s, ranks.started[0]
        self._children: list[Child] = []
        self._posted: set[object] = set()

    def run(self, started: Callable[[dict[int, int]], None]) -> Failure | None:
        """Returns the cause, if a rank has failed. In any case, none of ours is left. `started` gets their pids."""
        with self._launchers.rendezvous(self._timeout_s) as rendezvous:
            try:
                for rank in self._launchers.ours(self._ranks.started):
                    in_cloud = self._ranks.placement.grid.site(rank) == "cloud"
                    ranks = replace(self._ranks, noise_key="") if in_cloud else self._ranks
                    job = None if rank else self._job
                    self._children.append(Child(RankSpec(rank, ranks, job, rendezvous, dict(os.environ))))
                started({child.rank: child.process.pid or 0 for child in self._children})
                try:
                    failure = self._watch()
                except RunFailed as error:  # The crew is out of reach.
                    failure = Failure(SILENT, self._first + self._launchers.rank, f"has lost the others: {error}")
                if failure:
                    self._abort(failure)
                return failure
            finally:
                for child in self._children:
                    child.process.kill()
                for child in self._children:
                    child.process.join()
                    child.pipe.close()

    def _watch(self) -> Failure | None:
        launchers = self._launchers
        while len(launchers.notices("ended")) < len(self._ranks.started):
            wait([child.process.sentinel for child in self._look()], timeout=0.1)
            if stops := launchers.notices("stop"):
                for child in self._children[:1] if launchers.is_leader else ():
                    child.tell(Stop(stops[0]))
            limit_s = min(_FROZEN_SHARE * self._timeout_s, _HURRIED_S if stops else self._timeout_s)
            if (neighbour := launchers.silent_neighbor(limit_s)) is not None:
                self._post_failure(
                    Failure(SILENT, self._first + neighbour, f"has gone: its launcher was silent for {limit_s:.3g} s.")
                )
            if launchers.notices("failed"):
                return self._find_cause()
        return None

    def _look(self) -> list[Child]:
        """Posts what is new, and returns the children that are running."""
        running = [child for child in self._children if child.listen()]
        for child in self._children:
            if child in running and child.silent_s > _FROZEN_SHARE * self._timeout_s:
                child.failure = Failure(
                    SILENT, child.rank, f"is frozen: it gave no sign of life for {child.silent_s:.0f} s."
                )
                child.process.kill()
            for comes_back in child.hellos:
                self._post_once("hello", comes_back)
            if child.failure:
                self._post_failure(child.failure)
            elif child not in running:
                self._post_once("ended", child.rank)
        signals = (stop_reason(child.heartbeat.signal) for child in self._children if child.heartbeat.signal)
        if reason := self._stop_reason() or next(signals, None):
            self._post_once("stop", reason)
        return running

    def _find_cause(self) -> Failure:
        """The first word of a failure is often a bystander's."""
        time.sleep(_ECHOES_S)
        running, first = self._look(), self._failures()[0]
        for child in running if _TIMED_OUT.search(first.description) else ():
            if child.stuck_s > self._timeout_s / 2:
                stuck = (
                    f"has been at {child.heartbeat.place} for {child.stuck_s:.0f} s, and the others gave up waiting."
                )
                self._post_failure(
                    Failure(STUCK, child.rank, f"{stuck} If it is merely slow, raise trainer.timeout_s.")
                )
        self._launchers.post("present", self._launchers.rank)
        launchers, deadline = set(range(self._launchers.world_size or 1)), time.monotonic() + _ROLL_CALL_S
        while (absent := launchers - set(self._launchers.notices("present"))) and time.monotonic() < deadline:
            time.sleep(0.05)
        return min(
            self._failures() + [Failure(ABSENT, self._first + rank, "has gone with its launcher.") for rank in absent]
        )

    def _abort(self, failure: Failure) -> None:
        emergency_save = self._ranks.emergency_saves and failure.cause in (Cause.FAULT, Cause.OUTAGE, Cause.PEER_GONE)
        for child in self._children:
            child.tell(Abort(emergency_save))
        deadline = time.monotonic() + GRACE_S + emergency_save * self._timeout_s
        while time.monotonic() < deadline:
            if not (running := [child for child in self._children if child.listen()]):
                return
            for child in running:
                if child.silent_s > max(GRACE_S, emergency_save * _FROZEN_SHARE * self._timeout_s):
                    child.process.kill()
            wait([child.process.sentinel for child in running], timeout=0.1)

    def _failures(self) -> list[Failure]:
        return sorted(Failure(*notice) for notice in self._launchers.notices("failed"))

    def _post_failure(self, failure: Failure) -> None:
        self._post_once("failed", astuple(failure))

    def _post_once(self, topic: str, notice: object) -> None:
        if (topic, notice) not in self._posted:
            self._posted.add((topic, notice))
            self._launchers.post(topic, notice)
