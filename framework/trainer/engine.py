"""The distributed model as one object, for the leader."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Mapping, Sequence

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from framework.config.settings import Sampling
from framework.data.store.packing import Packed, pack_prompts
from framework.errors import LinkError
from framework.layout.memory import MemoryDemand
from framework.link.codecs import is_auto
from framework.model.nn.kv_cache import SharedPrefix
from framework.model.spec.architecture import EMBEDDING, HEAD
from framework.objectives import Objective
from framework.pipeline.round import UNIFORMS, round_data
from framework.protocol import commands
from framework.protocol.job import RankJob
from framework.protocol.messages import Query, Row
from framework.protocol.step_statistics import StepStatistics
from framework.schedules import Order
from framework.schedules.actions import format_order
from framework.schedules.spans import Span
from framework.system.devices import synchronize
from framework.trainer.command_client import CommandClient
from framework.trainer.link_quality import LinkQuality, measure_link
from framework.worker.rank import Rank

_GATHERS_IN_FLIGHT = 8


class Engine:
    """Turns each operation on the whole model into commands to all ranks, and reduces their replies."""

    def __init__(self, job: RankJob, leader: Rank) -> None:
        self._job = job
        self._site = leader.site
        self._gateway = leader.gateway
        self.peak_lr = leader.worker.optimizer.peak_lr
        self.tensor_names = [tensor.name for tensor in job.source.param_index.logical_tensors]
        self.client = client = CommandClient(leader)
        self.ranks = [info._asdict() for info in client.ask(commands.GetRankInfo())]
        # By now every rank has built its model, and the link has the machine to itself.
        probe_bytes = int(job.settings.link.max_frame_mb * 1e6) if is_auto(job.settings) else 0
        self._link = measure_link(client, probe_bytes) if self._gateway else LinkQuality()
        given = job.settings.trainer.peak_tflops
        ranks = len(job.assignments)
        self.rank_flops = [given * 1e12] * ranks if given else client.ask(commands.MeasurePeakFlops())
        """Each rank's peak FLOP/s."""
        gpus = client.ask(commands.GetGpuId())
        if len(self.rank_flops) != ranks or len(gpus) != ranks:
            raise LinkError("The cloud's reply is malformed: it must have one peak speed and one GPU id a rank.")
        slowest_first = sorted(range(ranks), key=self.rank_flops.__getitem__)
        self.peak_flops = sum({gpus[rank] or rank: self.rank_flops[rank] for rank in slowest_first}.values())
        """That of all the devices. A GPU that ranks share counts once, at the best speed that they measured."""

    @property
    def link(self) -> LinkQuality:
        return self._link.updated(self._gateway.meter) if self._gateway else self._link

    @property
    def link_bytes(self) -> int:
        return self._gateway.bytes if self._gateway else 0

    def train_step(
        self,
        step: int,
        packed: Packed,
        order: Order,
        norm_type: float,
        loss_scale: float,
        with_tensor_norms: bool,
        earlier_share: float = 0.0,
        objective: Objective | None = None,
    ) -> StepStatistics:
        """Computes the gradients, by the run's objective unless another is given."""
        tensors = round_data(packed)
        if objective:
            tensors[commands.OBJECTIVE] = torch.frombuffer(bytearray(cloudpickle.dumps(objective)), dtype=torch.uint8)
        command = commands.TrainStep(
            step,
            packed.forests,
            format_order(order),
            norm_type,
            loss_scale,
            with_tensor_norms,
            earlier_share,
            tensors=tensors,
        )
        if self._gateway:
            self._gateway.send_echo()
        ranks = self.client.ask(command)
        if len(ranks) != len(self._job.assignments) or any(r.objective_sums for r in ranks[len(self._site.ranks) :]):
            raise LinkError("The cloud's reply is malformed: it must have one row a rank, and no loss.")
        if not all(rank.fits(self._job.placement.topology.stages) for rank in ranks):
            raise LinkError("The cloud's statistics are malformed: they are of other stages or losses than this run's.")
        statistics = StepStatistics.reduce(ranks, norm_type, loss_scale)
        if list(statistics.tensor_norms) != list(range(len(self.tensor_names) if with_tensor_norms else 0)):
            raise LinkError("The cloud's statistics are malformed: they are of other tensors than this run's.")
        return statistics

    def optimizer_step(
        self,
        step: int,
        lr: float,
        divisor: float,
        dropped: bool,
        tensor_divisors: Mapping[str, float],
        overflowed: bool,
    ) -> None:
        numbered = [
            (n, float(tensor_divisors[name])) for n, name in enumerate(self.tensor_names) if name in tensor_divisors
        ]
        self.client.tell(commands.OptimizerStep(step, lr, divisor, dropped, numbered, overflowed))

    def synchronize(self) -> None:
        """Waits until the leader's device has applied the update."""
        synchronize(self._site.device)

    def evaluate(self, step: int, packed: Packed) -> list[commands.EvaluationSums]:
        return self._ask_the_head(commands.Evaluate(step, packed.forests, tensors=round_data(packed)))

    def log_probs(self, packed: Packed, temperature: float, reference: bool) -> np.ndarray:
        """The log-probability of each supervised token, in the order of the pack."""
        query = commands.GetLogProbs(0, packed.forests, temperature, reference, tensors=round_data(packed))
        microbatches = sorted(self._ask_the_head(query))
        return np.array([value for _, values in microbatches for value in values])

    def next_tokens(
        self,
        step: int,
        replicas: Sequence[Mapping[int, Sequence[int]]],
        prefixes: list[list[SharedPrefix]],
        new_cache: commands.CacheSize | None,
        sampling: Sampling,
        uniforms: Mapping[int, float],
    ) -> dict[int, commands.NextToken]:
        """Takes each replica's new tokens by the number of their sample, and returns the token that follows in each."""
        packed = pack_prompts(replicas)
        numbers: list[list[int | None]] = [[*samples] or [None] for samples in replicas]
        draws = [0.0 if number is None else uniforms[number] for number in itertools.chain(*numbers)]
        data = round_data(packed) | {UNIFORMS: torch.tensor(draws, dtype=torch.float64)}
        command = commands.Generate(step, packed.forests, numbers, prefixes, new_cache, sampling, tensors=data)
        return {each.sample: each for each in self._ask_the_head(command)}

    def memory_demands(self, order: Order) -> list[MemoryDemand]:
        """Each rank's free memory, and its needs for steps of this order."""
        microbatches = 1 + max(action.microbatch for action in order[0])
        return self.client.ask(commands.GetMemoryDemand(format_order(order), microbatches))

    def replica_hashes(self) -> list[tuple[str, dict[int, str]]]:
        """For each shard that several ranks hold: its parameter, and each rank's digest."""
        copies: defaultdict[tuple[str, object], dict[int, str]] = defaultdict(dict)
        for name, rank, digest in self.client.ask(commands.HashReplicatedShards()):
            copies[name, self._job.placement.shard(name, rank)][rank] = digest
        return [(name, digests) for (name, _), digests in copies.items()]

    def communication_dtype(self, parameter: str) -> torch.dtype:
        dtypes = dict(self.client.ask(commands.GetCommunicationDtypes()))
        for name, dtype in ({HEAD: dtypes[EMBEDDING]} | dtypes).items():  # A tied head is the embedding.
            if parameter in (name, *self._job.source.param_index.tensor_names(name)):
                return getattr(torch, dtype)
        raise KeyError(f"The model has no parameter {parameter}.")

    def trace(self) -> list[Span]:
        """What each rank did in the latest step, by the leader's clock."""
        spans = []
        for span in self.client.ask(commands.GetTrace()):
            ahead = 0.0 if span.rank in self._site.ranks else self.link.clock_offset_s
            spans.append(span._replace(start=span.start - ahead, end=span.end - ahead))
        return spans

    def gather_parameters(self, stored: bool = False) -> Generator[tuple[str, Tensor], None, None]:
        """Yields each trainable parameter, unsharded and in model order. Give no other command until it is closed.

        `stored` takes them from the checkpoint that was verified last.
        """
        index = self._job.source.param_index
        query: Callable[[str], Query[None]] = commands.ReadParameter if stored else commands.GatherParameter
        remote = [name for name in index.trained if self._job.placement.owners(name)[0] not in self._site.ranks]
        requests = map(query, remote)
        remote_names = set(remote)
        in_flight: deque[Query[None]] = deque()
        for name in index.trained:
            if name in remote_names:  # Some requests are always in flight, to hide the link's delay.
                for request in itertools.islice(requests, _GATHERS_IN_FLIGHT if name == remote[0] else 1):
                    self.client.send_to_cloud(request)
                    in_flight.append(request)
                tensors = self.client.receive_from_cloud(in_flight.popleft()).tensors
            else:
                tensors = self.client.ask_own_site(query(name)).tensors
            dtype = getattr(torch, index[name].exported_dtype(self._job.settings.precision.param_dtype))
            if {key: (each.shape, each.dtype) for key, each in tensors.items()} != {name: (index[name].shape, dtype)}:
                raise LinkError(f"The reply to an export of {name} holds something else.")
            try:
                yield name, tensors[name]
            except GeneratorExit:
                for request in in_flight:
                    self.client.receive_from_cloud(request)
                raise

    def shutdown(self) -> None:
        self.client.tell(commands.Shutdown())

    def _ask_the_head(self, query: Query[Row]) -> list[Row]:
        """Has all ranks execute a query to which only those with the head reply. The cloud has none."""
        own, clouds = self.client.ask_each_site(query)
        if clouds:
            raise LinkError(f"The cloud's reply to {query.kind} is malformed: it has no head, and so no results.")
        return own
