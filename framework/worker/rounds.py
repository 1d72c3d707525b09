"""Takes a round of microbatches through one rank's stages."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from framework.distributed.sharded_parameters import ShardedParameters
from framework.distributed.site import Site
from framework.errors import LinkError
from framework.model.nn.kv_cache import KVCache
from framework.model.nn.rank_model import RankModel
from framework.pipeline.executor import Executor, Replica
from framework.pipeline.rank_channels import RankChannels
from framework.pipeline.readout import Readout
from framework.pipeline.round import Round
from framework.pipeline.stage import Stage
from framework.pipeline.timer import SpanTimer
from framework.protocol.job import RankJob
from framework.schedules.actions import forward_only, parse_order
from framework.schedules.checker import check
from framework.schedules.programs import Program
from framework.schedules.step_size import SHARED_TOKEN_SIZE


class RoundRunner:
    """Checks a round and its order, which may have come over the link, and executes this rank's part of them."""

    def __init__(
        self, job: RankJob, site: Site, model: RankModel, params: ShardedParameters, channels: RankChannels
    ) -> None:
        self._model = model
        self._params = params
        self._channels = channels
        self._device = site.device
        self._placement = job.placement
        self._max_frame_mb = job.settings.link.max_frame_mb
        self._position = job.placement.grid.position(site.rank)
        self._executor = Executor(job.placement.topology, job.placement.architecture.stream_size)
        self.program = functools.lru_cache(maxsize=16)(self._checked_program)
        self.replicas = list(channels.by_replica)
        """Those that this rank serves."""
        self.largest_microbatch: list[int] = []
        """The tokens that each of its samples computes, in the latest round."""

    def run(
        self, round: Round, order: tuple[str, ...] | None, timer: SpanTimer, kv_caches: Mapping[int, KVCache]
    ) -> list[Stage]:
        """Executes this rank's actions on the round's microbatches, for each replica that it serves."""
        microbatches, left_over = divmod(len(round.forests), self._placement.grid.replicas)
        self.largest_microbatch = list(map(len, max(round.forests, key=lambda each: each.computed_tokens).spans()))
        size = max(forest.computed_tokens + SHARED_TOKEN_SIZE * sum(forest.shared) for forest in round.forests)
        fewest_bytes = size * self._placement.architecture.stream_size / 8  # a bit a value
        if left_over or (not round.data and fewest_bytes > self._max_frame_mb * 1e6):
            raise LinkError("The lengths of a round do not fit the replicas, or link.max_frame_mb.")
        replicas = []
        for replica, channels in self._channels.by_replica.items():
            own = round.slice(replica * microbatches, (replica + 1) * microbatches)
            own = replace(own, kv_cache=kv_caches.get(replica))
            stages = {stage: Stage(self._model, stage, own, self._device) for stage in self._model.chunks}
            replicas.append(Replica(own, stages, channels))
        self._params.data_parallel.begin_round()
        self._executor.execute(self.program(microbatches, order), replicas, timer)
        return [stage for replica in replicas for stage in replica.stages.values()]

    def readouts(self, stages: Sequence[Stage]) -> list[Readout]:
        """Those whose results this rank reports. Tensor-parallel ranks all have the same."""
        return [stage.readout for stage in stages if stage.readout and self._position.tp_rank == 0]

    def _checked_program(self, microbatches: int, lines: tuple[str, ...] | None) -> Program:
        """This rank's actions, sends and receives. Without an order, they are those of forward passes alone."""
        topology = self._placement.topology
        try:
            order = forward_only(topology, microbatches) if lines is None else parse_order(lines)
        except ValueError as error:
            raise LinkError(f"The order of a step is malformed: {error!s:.200}.") from None
        return check(order, topology, microbatches, training=lines is not None)[self._position.pp_rank]
