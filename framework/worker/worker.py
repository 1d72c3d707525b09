"""One rank's share of each command."""

import functools
import hashlib
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from framework.data.batches import IGNORED
from framework.distributed.groups import Groups
from framework.distributed.sharded_parameters import ShardedParameters
from framework.distributed.site import Site
from framework.errors import LinkError
from framework.layout.memory import Demand, Footprint
from framework.link.codecs import token_bytes
from framework.link.frames import Frame, validated
from framework.model.nn.chunk import ChunkOptions
from framework.model.nn.microbatch import KVCache, LossWeights
from framework.model.nn.rank_model import RankModel
from framework.model.ops.kernels import Runtime, WeightCopies
from framework.model.ops.randomness import seed_default
from framework.model.spec.tensor_shard import TensorShard
from framework.optim.optimizer import OptimizerWrapper
from framework.pipeline.executor import Executor, Replica
from framework.pipeline.peak_flops import peak_flops
from framework.pipeline.rank_channels import RankChannels
from framework.pipeline.stage import Round, Stage
from framework.pipeline.timer import SpanTimer
from framework.protocol.job import RankJob
from framework.protocol.step_statistics import timings
from framework.runs.folder import rank_entry
from framework.schedules.actions import Action, forward_only, parse_order
from framework.schedules.checker import check
from framework.schedules.programs import Program
from framework.schedules.spans import NORM, UPDATE
from framework.settings import Count, LuLora
from framework.system.devices import autocast, free_bytes, memory_id, synchronize
from framework.worker.compute import Compute
from framework.worker.shard_checkpointer import ShardCheckpointer

_Lengths = Annotated[list[Annotated[list[Count], Field(min_length=1)]], Field(min_length=1)]


class Worker:
    """All ranks of a site serve each command together. What the root returns is the site's reply."""

    def __init__(self, job: RankJob, site: Site, groups: Groups, channels: RankChannels, compute: Compute) -> None:
        placement, parallelism, architecture = job.placement, job.settings.parallelism, job.source.architecture
        self._site, self._placement, self._channels, self._compute = site, placement, channels, compute
        self._settings, precision = job.settings, compute.precision
        self.largest: list[int] = []
        """The lengths of the samples in the largest microbatch of the latest round."""
        self._frame_bytes = job.settings.link.max_frame_mb * 1e6
        self._position = placement.grid.position(site.rank)

        sequence_parallel = parallelism.sequence_parallel and groups.tp.size() > 1
        copies = WeightCopies(keep=parallelism.zero_stage < 3 or groups.shards.size() == 1)
        runtime = Runtime(compute.kernels, precision.dtype, precision.settings.fp8, copies)
        options = ChunkOptions(
            site.device,
            groups.tp,
            groups.alone,
            precision.param_dtype,
            sequence_parallel,
            parallelism.recompute,
            runtime,
            compute.logit_rows,
        )
        self.model = RankModel(placement.param_index, placement.parts(self._position.pp_rank), options)
        self.params = ShardedParameters(self.model, placement, site, groups, precision, parallelism.zero_stage)
        trained = [(param.master, param.weight) for param in self.params.trained.values()]
        local_lr = job.settings.peft.local_lr if isinstance(job.settings.peft, LuLora) else 0.0
        self.optimizer = OptimizerWrapper(
            trained, job.settings.optimizer.algorithm, local_lr, compute.kernels.optimizer_step
        )
        self.checkpointer, self._seed = ShardCheckpointer(job, site, self.params, self.optimizer), job.settings.seed

        self._timer = SpanTimer(site.rank, site.device)  # of the latest step
        self._kv_caches: dict[int, KVCache] = {}  # by replica, during generation
        self._executor = Executor(placement.topology, architecture.hidden_size)
        self._program = functools.lru_cache(maxsize=16)(self._checked_program)

    def serve(self, command: Frame) -> Frame | None:
        handlers: dict[str, Callable[..., Frame | None]] = {
            "introduce": self._introduce,
            "gauge": self._gauge,
            "demand": self._demand,
            "describe": self._describe,
            "step": functools.partial(self._step, command.tensors),
            "apply": self._apply,
            "evaluate": functools.partial(self._evaluate, command.tensors),
            "generate": functools.partial(self._generate, command.tensors),
            "export": self._export,
            "hash": self._hash,
            "trace": self._trace,
            **self.checkpointer.handlers(command.tensors),
        }
        if command.kind not in handlers:
            raise LinkError(f"There is no command {command.kind!r:.40}.")
        if command.kind != "generate":
            self._kv_caches = {}
        # A callback may have turned either on.
        with autocast(self._site.device, None), torch.inference_mode(False):
            return handlers[command.kind](**_arguments(handlers[command.kind], command))

    def _introduce(self) -> Frame:
        entry = rank_entry(self._placement.grid.site(self._site.rank), self._site.rank, os.getpid())
        return self._site.collect([entry | {"precision": self._compute.precision.settings.name}])

    def _gauge(self) -> Frame:
        return self._site.collect([peak_flops(self._site.device, self._compute.precision.dtype)])

    def _demand(self, order: list[str], microbatches: Count) -> Frame:
        """What memory this rank has, and what it would need for steps of this order."""
        pp_rank, device, settings = self._position.pp_rank, self._site.device, self._settings
        footprint = Footprint(self._placement, pp_rank, settings.parallelism, self._compute.precision.settings)
        actions = [step for step in self._program(microbatches, tuple(order)) if isinstance(step, Action)]
        fixed = max(0, footprint.state_bytes() - self._held_bytes()) + footprint.workspace_bytes(
            self._compute.logit_rows
        )
        frame_tokens = None
        if self._placement.topology.has_link:
            frame_tokens = self._frame_bytes / token_bytes(settings, self._placement.architecture.hidden_size)
        room = memory_id(device), device.type == "cuda", free_bytes(device)
        return self._site.collect([Demand(*room, fixed, footprint.token_bytes(actions), frame_tokens)])

    def _held_bytes(self) -> int:
        """Of the weights, their masters and the optimizer's state so far."""
        held = 0
        for param in self.params.values():
            state = [value for value in self.optimizer.state(param.master).values() if isinstance(value, Tensor)]
            held += param.master.nbytes + sum(tensor.nbytes for tensor in state)
            held += param.parameter.nbytes * (param.parameter.dtype != param.master.dtype)
        return held

    def _describe(self) -> Frame:
        return self._site.collect([(name, str(param.communication_dtype)) for name, param in self.params.items()])

    def _step(
        self,
        data: Mapping[str, Tensor],
        step: int,
        lengths: _Lengths,
        order: list[str],
        norm_type: float,
        loss_scale: float,
    ) -> Frame:
        """Leaves the gradients, times `loss_scale`, in place for `apply`."""
        previous, self._timer = self._timer, SpanTimer(self._site.rank, self._site.device)
        supervised_tokens = int((data["targets"] != IGNORED).sum()) if data else 1
        loss_weights = LossWeights(token=loss_scale / sum(map(sum, lengths)), microbatch=1 / len(lengths))
        round = Round(step, lengths, data, loss_scale / supervised_tokens, self._seed, loss_weights)
        self.params.zero_gradients()
        losses = self._losses(self._execute(round, tuple(order), self._timer))
        with self._timer.span(NORM):
            self.params.reduce_gradients()
            counted = [param for param in self.params.trained.values() if param.counted]
            gradients: list[Any] = [param.master.grad for param in counted if param.weight.learns == "backprop"]
            weights = [param.master for param in counted]
            numbers = torch.cat(
                [losses, self._compute.kernels.statistics(weights, gradients, norm_type, self._site.device)]
            )
        spans = [*self._timer.spans(), *(span for span in previous.spans() if span.name == UPDATE)]
        return self._report(numbers.cpu().tolist() + timings(spans, self._placement.topology.stages))

    def _apply(self, step: int, lr: float, divisor: float, dropped: bool) -> None:
        """Has no reply, so the leader can start the next step while the verdict is still on its way."""
        with self._timer.span(UPDATE), self.checkpointer.updating(step):
            seed_default(self._site.device, self._seed, step)  # for an optimizer or a callback that draws
            if dropped:
                self.optimizer.discard()
            else:
                self.optimizer.apply(lr, divisor)
                self.params.copy_masters_to_model()

    def _evaluate(self, data: Mapping[str, Tensor], step: int, lengths: _Lengths) -> Frame:
        unread = SpanTimer(self._site.rank, self._site.device)
        loss = self._losses(self._execute(Round(step, lengths, data, None), None, unread))[0]
        self.params.sharding.end_round()
        synchronize(self._site.device)
        return self._report([float(loss)])

    def _generate(self, data: Mapping[str, Tensor], step: int, lengths: _Lengths, continues: bool) -> Frame:
        """The next token of each sample. Unless it `goes_on` from the round before, these are new prompts."""
        if not continues:
            self._kv_caches = {replica: KVCache([0] * len(lengths[0])) for replica in self._channels.by_replica}
        if not self._kv_caches or any(
            len(kv_cache.lengths) != len(lengths[0]) for kv_cache in self._kv_caches.values()
        ):
            raise LinkError("A round of generation goes on from none.")
        stages = self._execute(Round(step, lengths, data, None), None, SpanTimer(self._site.rank, self._site.device))
        self.params.sharding.end_round()
        for kv_cache in self._kv_caches.values():
            kv_cache.lengths = [old + new for old, new in zip(kv_cache.lengths, lengths[0], strict=True)]
        return self._site.collect([token for stage in stages for token in stage.chosen])

    def _export(self, name: str) -> Frame:
        """The root puts the parameter together from its pieces."""
        if name not in self._placement.param_index or self._placement.owners(name)[0] not in self._site.ranks:
            raise LinkError(f"This site does not hold {name!r:.80}.")
        own = {name: self.params[name].value.cpu()} if name in self.params else {}
        frames = {rank: self._site.fetch(Frame("weights", {}, own), rank) for rank in self._placement.owners(name)}
        if self._site.rank != self._site.root:
            return Frame("weights")
        whole = torch.empty(self._placement.param_index[name].shape, dtype=self._compute.precision.param_dtype)
        tensor_shards = {self._placement.shard(name, rank): frame.tensors[name] for rank, frame in frames.items()}
        TensorShard.whole(whole.shape).fill(whole, tensor_shards)
        return Frame("weights", {}, {name: whole})

    def _hash(self) -> Frame:
        """Of each piece that another rank holds too."""
        rows = []
        for name, param in self.params.items():
            if self._placement.has_copies(name):
                digest = hashlib.sha256()
                for tensor in {tensor.dtype: tensor for tensor in (param.master.detach(), param.value)}.values():
                    digest.update(tensor.cpu().view(torch.uint8).numpy().data)
                rows.append((name, self._site.rank, digest.hexdigest()))
        return self._site.collect(rows)

    def _trace(self) -> Frame:
        return self._site.collect(self._timer.spans())

    def _execute(self, round: Round, order: tuple[str, ...] | None, timer: SpanTimer) -> list[Stage]:
        microbatches, device = len(round.lengths) // self._placement.grid.replicas, self._site.device
        self.largest = list(max(round.lengths, key=sum))
        # No codec takes less than a bit for a value.
        largest = sum(self.largest) * self._placement.architecture.hidden_size / 8
        if len(round.lengths) % self._placement.grid.replicas or (not round.data and largest > self._frame_bytes):
            raise LinkError("The lengths of a round do not fit the replicas, or link.max_frame_mb.")
        replicas = []
        for replica, channels in self._channels.by_replica.items():
            part = round.part(replica * microbatches, (replica + 1) * microbatches)
            part = replace(part, kv_cache=self._kv_caches.get(replica))
            stages = {stage: Stage(self.model, stage, part, device) for stage in self.model.chunks}
            replicas.append(Replica(part, stages, channels))
        self.params.sharding.begin_round()
        self._executor.execute(self._program(microbatches, order), replicas, timer)
        return [stage for replica in replicas for stage in replica.stages.values()]

    def _losses(self, stages: Sequence[Stage]) -> Tensor:
        """This rank's share of the loss, and of each auxiliary loss."""
        losses = torch.stack([torch.stack([stage.loss, *stage.auxiliary.values()]) for stage in stages]).sum(dim=0)
        return losses if self._position.tp_rank == 0 else torch.zeros_like(losses)

    def _checked_program(self, microbatches: int, lines: tuple[str, ...] | None) -> Program:
        """Without an order, the program of an evaluation."""
        topology = self._placement.topology
        try:
            order = forward_only(topology, microbatches) if lines is None else parse_order(lines)
        except ValueError as error:
            raise LinkError(f"The order of a step is malformed: {error!s:.200}.") from None
        return check(order, topology, microbatches, training=lines is not None)[self._position.pp_rank]

    def _report(self, numbers: list[float]) -> Frame:
        return Frame("report", {"rows": self._site.gather(torch.tensor(numbers, dtype=torch.float64))})


def _arguments(handler: Callable[..., Any], command: Frame) -> dict[str, Any]:
    """A command's fields, held against its handler's signature."""
    parameters = inspect.signature(handler).parameters
    if command.fields.keys() != parameters.keys():
        raise LinkError(f"The command {command.kind} has {list(command.fields)!s:.200} in place of {list(parameters)}.")
    return {
        name: validated(parameters[name].annotation, value, f"The {name} of the command {command.kind}")
        for name, value in command.fields.items()
    }
