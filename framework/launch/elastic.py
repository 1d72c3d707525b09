"""How many replicas an elastic run has, as ranks come and go. Each change is a restart that resumes."""

import math
import time
from dataclasses import dataclass, field, replace

from framework.errors import UserError
from framework.launch.watchdog import Cause, Failure
from framework.layout.grid import Grid
from framework.protocol.job import REGROWING, RankJob
from framework.schedules import Topology
from framework.settings import ParallelismSettings


def with_replicas(settings: ParallelismSettings, dp: int) -> ParallelismSettings:
    return replace(settings, dp=dp, edge_dp=math.gcd(settings.edge_dp, dp))


def fit_world(settings: ParallelismSettings, topology: Topology, site: str, world_size: int) -> ParallelismSettings:
    """Under torchrun: as many replicas as there are ranks for. Ranks that are left over stand by."""
    smaller = (with_replicas(settings, dp) for dp in range(settings.dp, 0, -1))
    return next((fit for fit in smaller if len(Grid.of(topology, fit).started(site)) <= world_size), settings)


@dataclass
class Capacity:
    """On one machine, where no agent knows what is there: a lost replica is tried again after a while."""

    full: ParallelismSettings
    lost_replicas: int = 0
    lost_devices: set[str] = field(default_factory=set)
    _since: float = 0.0

    @property
    def settings(self) -> ParallelismSettings:
        return with_replicas(self.full, self.full.dp - self.lost_replicas)

    def shrink(self, failure: Failure, ranks: RankJob) -> bool:
        """Whether the run can go on without the replica at fault. The edge is none."""
        grid = ranks.placement.grid
        if (
            not self.full.elastic
            or failure.cause != Cause.FAULT
            or grid.replicas == 1
            or grid.site(failure.rank) == "edge"
        ):
            return False
        self.lost_replicas, self._since = self.lost_replicas + 1, time.monotonic()
        self.lost_devices.add(ranks.assignments[failure.rank].device)
        return True

    def follow(self, replicas: str) -> None:
        """An edge takes the count from its cloud, which decides when to grow."""
        if not (replicas.isdecimal() and 0 < int(replicas) <= self.full.dp):
            raise UserError(f"The cloud has {replicas:.20} replicas, more than parallelism.dp={self.full.dp} here.")
        self.lost_replicas, self._since = self.full.dp - int(replicas), math.inf

    def stop_reason(self) -> str | None:
        due = (
            self.lost_replicas
            and self.full.regrow_after_s
            and time.monotonic() - self._since >= self.full.regrow_after_s
        )
        return REGROWING if due else None

    def regrow(self) -> None:
        self.lost_replicas, self.lost_devices = 0, set()
