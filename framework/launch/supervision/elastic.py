"""The number of data-parallel replicas of an elastic run. Each change is a restart that resumes the run."""

import math
import time
from dataclasses import dataclass, field

from framework.config.settings import ParallelismSettings
from framework.errors import UserError
from framework.launch.rank.watchdog import Cause, Failure
from framework.layout.grid import with_replicas
from framework.protocol.job import RankJob


@dataclass
class ElasticReplicas:
    """Tracks lost replicas on one machine. No torchrun agent reports their return, so they are retried on a timer."""

    full: ParallelismSettings
    lost_replicas: int = 0
    lost_devices: set[str] = field(default_factory=set)
    _since: float = 0.0

    @property
    def settings(self) -> ParallelismSettings:
        return with_replicas(self.full, self.full.dp - self.lost_replicas)

    def shrink(self, failure: Failure, ranks: RankJob) -> bool:
        """Drops the failed rank's replica, and returns whether the run can continue. The edge is no replica.

        The `ep` replicas that share the experts go together, so that no survivor has to hold more of those.
        """
        grid = ranks.placement.grid
        is_replica = grid.replicas > self.full.ep and grid.site(failure.rank) != "edge"
        if not (self.full.elastic and failure.cause == Cause.FAULT and is_replica):
            return False
        self.lost_replicas += self.full.ep
        self._since = time.monotonic()
        self.lost_devices.add(ranks.assignments[failure.rank].device)
        return True

    def follow_cloud(self, replicas: int) -> None:
        """Adopts the cloud's number of replicas at the edge. The cloud decides when to grow."""
        if replicas not in range(self.full.dp, 0, -self.full.ep):
            raise UserError(f"The cloud has {replicas} replicas, but parallelism.dp={self.full.dp} here.")
        self.lost_replicas = self.full.dp - replicas
        self._since = math.inf

    def should_regrow(self) -> bool:
        wait_s = self.full.regrow_after_s
        return bool(self.lost_replicas and wait_s and time.monotonic() - self._since >= wait_s)

    def regrow(self) -> None:
        self.lost_replicas = 0
        self.lost_devices.clear()
