"""Restarts a run's ranks: after an elastic run loses or regains a replica, and for a cloud's next job."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from omegaconf import DictConfig

from framework.errors import HorseshoeError, RunFailed, Stopped, UserError
from framework.launch.cluster.launcher_group import LauncherGroup, StoreLost
from framework.launch.cluster.signals import StopRequest
from framework.launch.preparation import Preparation, prepare
from framework.launch.rank.main_module import Definitions
from framework.launch.rank.watchdog import Cause, Failure
from framework.launch.supervision.elastic import ElasticReplicas
from framework.launch.supervision.supervisor import Supervisor
from framework.protocol.job import Interruption, RankJob
from framework.system import backlog
from framework.system.terminal import console, print_warning, printable
from framework.trainer.job import Job


@dataclass
class RestartLoop:
    """Runs one set of ranks after another under a `Supervisor`, and returns the summary."""

    config: DictConfig
    preparation: Preparation
    launchers: LauncherGroup
    first_jobs: tuple[RankJob, Job | None] | None
    is_abandoned: Callable[[], bool]

    def __post_init__(self) -> None:
        self.request = StopRequest()
        self.replicas = ElasticReplicas(self.preparation.settings.parallelism)
        self._definitions = Definitions(self.preparation.config)
        self._has_ended_cleanly = False
        self._of_the_command = self.preparation

    def run(self) -> dict[str, Any]:
        try:
            return self._run_cloud() if self.preparation.settings.link.site == "cloud" else self._run_leader_site()
        except StoreLost:
            if not self._has_ended_cleanly:
                raise
            summary = self.preparation.folder.summary() or {"status": "stopped"}
            raise Stopped(Interruption.TORCHRUN.reason, summary) from None

    def _run_leader_site(self) -> dict[str, Any]:
        """Runs the site that has the leader. Only an elastic run takes more than one attempt."""
        folder = self.preparation.folder
        failures_at_step: Counter[int] = Counter()
        while True:
            ranks, failure = self._attempt()
            has_finished = (folder.summary() or {}).get("status") == "finished"
            if failure is None:
                with self.launchers.together():
                    folder.check_written()
                summary = self._from_leader(folder.summary() if self.launchers.is_leader else None)
                obeyed = self._interruptions("stopped")
                if final := [stop for stop in self._interruptions("stop") + obeyed if stop is not Interruption.REGROW]:
                    raise Stopped(final[0].reason, summary)
                if not obeyed:
                    return summary
                self.replicas.regrow()
            elif failure.cause in (Cause.OUTAGE, Cause.INTERRUPTED):
                if summary := self._from_leader(folder.summary() if has_finished else None):
                    return summary  # Only the closing messages were lost.
                raise Stopped(failure.description, self._write_summary("stopped", failure.description))
            elif failure.cause == Cause.RESHAPED:
                self.replicas.follow_cloud(failure.replicas)
            elif failure.cause == Cause.RECONFIGURED:
                if self.launchers.is_leader:
                    console().print("The cloud restarts with this job's settings.")
            elif self.request.signal or has_finished:
                raise _error(failure, ranks)
            elif failure.cause == Cause.PEER_GONE and self.replicas.full.elastic:
                step = self._from_leader(folder.furthest_step())
                failures_at_step[step] += 1
                if failures_at_step[step] >= self.replicas.full.dp // self.replicas.full.ep:
                    raise _error(failure, ranks)  # The cloud has no replica left to drop.
                print_warning(f"{failure.description} The run is elastic, so it may come back with fewer replicas.")
            elif not self._shrink(failure, ranks):
                raise _error(failure, ranks)

    def _run_cloud(self) -> dict[str, Any]:
        """Runs a separately started cloud, while the edge has more jobs or, with `link.stay`, until a signal."""
        from framework.launch.edge_choices import offered_models

        stays = self.preparation.settings.link.stay
        with self.launchers.together():
            offered = offered_models(self.preparation.settings.link.models)
        offered.pop(self.preparation.start["inputs"]["model"], None)  # That one keeps its settings under `model`.
        while True:
            ranks, failure = self._attempt()
            hellos = self._from_leader(self.launchers.notices("hello"))
            has_more = stays or any(hellos)
            stops = self._interruptions("stop")
            cause = failure.cause if failure else None
            reasons = [stop.reason for stop in stops if stop is not Interruption.REGROW]
            if failure and cause == Cause.OUTAGE and not stays:
                reasons.append(failure.description)
            if reasons:
                raise Stopped(reasons[0], self._write_summary("stopped", reasons[0]))
            if stops and cause in (None, Cause.INTERRUPTED):
                self.replicas.regrow()

            if failure is None or cause == Cause.DISMISSED:
                if failure and self.launchers.is_leader:
                    console().print(failure.description)
                if not has_more:
                    written = self._from_leader(self.preparation.folder.summary() if self.launchers.is_leader else None)
                    return written or self._write_summary("finished", None)
            elif cause == Cause.RECONFIGURED:
                self._follow_edge(failure.description, offered)
            elif not hellos and cause != Cause.INTERRUPTED and self._has_other_settings():
                self._refuse_edge(self.preparation.edge_choices, _error(failure, ranks))
            elif cause == Cause.EDGE_RESTARTED:
                print_warning(failure.description)
            elif cause == Cause.INTERRUPTED or self._shrink(failure, ranks):
                continue  # with the same job
            elif not (hellos and has_more):  # What failed before any edge came would only fail again.
                raise _error(failure, ranks)
            elif cause != Cause.RESHAPED:
                print_warning(_error(failure, ranks))

    def _follow_edge(self, choices: str, offered: Mapping[str, str]) -> None:
        """Prepares the cloud's next ranks with what an edge has chosen."""
        from framework.launch.edge_choices import with_edge_choices

        own = self._of_the_command
        try:
            config = with_edge_choices(self.config, own.settings.precision.name, offered, choices)
            self._use(replace(prepare(config, own.folder, own.identity, self.launchers), edge_choices=choices))
            self.first_jobs = self.preparation.jobs(self.replicas.settings, self.launchers, self.replicas.lost_devices)
        except HorseshoeError as error:
            self._refuse_edge(choices, error)
        else:
            if self.launchers.is_leader:
                console().print(printable(f"Restarting with the edge's settings: {choices:.1000}"))

    def _refuse_edge(self, choices: str, error: Exception) -> None:
        """Goes back to the command's settings. When the edge returns, both sites then name what differs."""
        print_warning(f"The edge's settings cannot be used here: {error}")
        self._use(replace(self._of_the_command, edge_choices=choices))

    def _use(self, preparation: Preparation) -> None:
        self.preparation = preparation
        self.replicas.full = preparation.settings.parallelism

    def _has_other_settings(self) -> bool:
        return self.preparation.settings != self._of_the_command.settings

    def _attempt(self) -> tuple[RankJob, Failure | None]:
        folder = self.preparation.folder
        replicas = self.replicas
        ranks, job = self.first_jobs or self.preparation.jobs(replicas.settings, self.launchers, replicas.lost_devices)
        self.first_jobs = None
        self._has_ended_cleanly = False
        if self.launchers.is_leader:
            folder.forget_summary()
        failure = Supervisor(ranks, job, folder, self.launchers, self._interruption, self._definitions).run()
        self._has_ended_cleanly = failure is None
        backlog.flush()
        is_ours = failure and failure.cause in (Cause.FAULT, Cause.STORAGE, Cause.BAD_STATE, Cause.MISTAKE)
        if is_ours and self.launchers.is_leader and ranks.sites_are_separate:
            from framework.launch.supervision.shutdown_notices import notify_failure

            notify_failure(ranks.settings.link, ranks.session)
        return ranks, failure

    def _from_leader(self, value: Any) -> Any:
        """Returns the first launcher's `value`, so that all launchers decide alike."""
        return self.launchers.all_gather(value)[0]

    def _interruption(self) -> Interruption | None:
        if self.is_abandoned():
            raise KeyboardInterrupt
        if self.request.signal:
            return Interruption(self.request.signal)
        if self.launchers.is_orphaned:
            return Interruption.TORCHRUN
        return Interruption.REGROW if self.replicas.should_regrow() else None

    def _interruptions(self, topic: str) -> list[Interruption]:
        """Returns the interruptions that were asked for (`stop`), or that the leader obeyed (`stopped`)."""
        return list(map(Interruption, self._from_leader(self.launchers.notices(topic))))

    def _shrink(self, failure: Failure, ranks: RankJob) -> bool:
        """Drops the failed replica if the run is elastic. Under torchrun, its agent does that."""
        if shrunk := not self.launchers.world_size and self.replicas.shrink(failure, ranks):
            print_warning(f"{_error(failure, ranks)}\nContinuing with dp={self.replicas.settings.dp}.")
        return shrunk

    def _write_summary(self, status: str, reason: str | None) -> dict[str, Any]:
        return self._from_leader(self.preparation.write_summary(status, reason) if self.launchers.is_leader else None)


def _error(failure: Failure, ranks: RankJob) -> Exception:
    if failure.cause == Cause.MISTAKE:
        return UserError(failure.description)
    if failure.cause not in (Cause.FAULT, Cause.BAD_STATE):
        return RunFailed(failure.description)
    grid = ranks.placement.grid
    label = grid.label(failure.rank) if failure.rank in grid.ranks else f"rank {failure.rank}"
    return RunFailed(f"{label.capitalize()} {failure.description}", failure.traceback)
