"""One rank's model and optimizer, and the commands that train them."""

import functools
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from framework.config.components import build, checked
from framework.config.settings import LuLora
from framework.data.store.packing import supervised_counts
from framework.distributed.groups import ProcessGroups
from framework.distributed.logical_gradients import LogicalGradients
from framework.distributed.sharded_parameters import ShardedParameters
from framework.distributed.site import Site
from framework.errors import LinkError
from framework.layout.memory import MemoryDemand, MemoryEstimate
from framework.link.codecs import Auto, token_bytes
from framework.model.nn.chunk import ChunkOptions
from framework.model.nn.context_parallel import ContextParallel
from framework.model.nn.microbatch import AUXILIARY_LOSSES, LossWeights
from framework.model.nn.rank_model import RankModel
from framework.model.ops.kernels import Runtime, WeightCopies
from framework.model.ops.randomness import seed_default
from framework.objectives import Objective
from framework.optim.groups import assign_groups
from framework.optim.optimizer import OptimizerWrapper
from framework.pipeline.rank_channels import RankChannels
from framework.pipeline.round import Round
from framework.pipeline.stage import Stage
from framework.pipeline.timer import SpanTimer
from framework.protocol import commands
from framework.protocol.job import RankJob
from framework.protocol.messages import Command, Reply
from framework.protocol.step_statistics import RankStatistics, Timings, WorkerMetric
from framework.schedules.actions import Action
from framework.schedules.spans import NORM, UPDATE
from framework.system.devices import autocast, free_bytes, memory_id, synchronize, to_host
from framework.worker.accumulator import Accumulator
from framework.worker.callback import RankView, build_worker_callbacks
from framework.worker.compute import Compute
from framework.worker.inference import Inference
from framework.worker.inspector import Inspector
from framework.worker.rounds import RoundRunner
from framework.worker.shard_checkpointer import ShardCheckpointer


class Worker:
    """Holds one rank's model chunks and optimizer. All the workers of a site execute each command together."""

    def __init__(
        self, job: RankJob, site: Site, groups: ProcessGroups, channels: RankChannels, compute: Compute
    ) -> None:
        settings = job.settings
        placement = job.placement
        precision = compute.precision
        self._site = site
        self._placement = placement
        self._channels = channels
        self._compute = compute
        self._settings = settings
        self._position = placement.grid.position(site.rank)

        parallelism = settings.parallelism
        copies = WeightCopies(keep=parallelism.zero_stage < 3 or groups.dense.shards.size() == 1)
        options = ChunkOptions(
            site.device,
            groups.tp,
            groups.alone,
            precision.param_dtype,
            parallelism.sequence_parallel and groups.tp.size() > 1,
            parallelism.recompute,
            Runtime(compute.kernels, precision.dtype, precision.settings.fp8, copies),
            compute.logit_rows,
            ContextParallel(groups.cp),
            groups.ep,
        )
        self.model = RankModel(placement.param_index, placement.stages_of(self._position.pp_rank), options)
        self.params = ShardedParameters(self.model, placement, site, groups, precision, parallelism.zero_stage)
        self.optimizer = OptimizerWrapper(
            [(name, param.master, param.spec) for name, param in self.params.trained.items()],
            settings.optimizer.algorithm,
            settings.peft.local_lr if isinstance(settings.peft, LuLora) else 0.0,
            compute.kernels.optimizer_step,
            assign_groups(placement.param_index, settings.optimizer.groups),
        )
        self.checkpointer = ShardCheckpointer(job, site, self.params, self.optimizer)
        has_head = any(chunk.stage_layers.has_head for chunk in self.model.chunks.values())
        self._objective = build(Objective, settings.objective, "objective") if has_head else None
        self._callbacks = build_worker_callbacks(settings.worker_callbacks)
        self.rounds = RoundRunner(job, site, self.model, self.params, channels)
        self._inference = Inference(
            site, self.rounds, placement.grid.replicas, self._objective, self.checkpointer.reference
        )
        inspector = Inspector(site, placement, self.params, precision)
        self._services = self, self._inference, self.checkpointer, inspector

        self._accumulator = Accumulator(self.params, placement.architecture)
        self._has_client = job.has_client
        self._timer = SpanTimer(site.rank, site.device)  # of the latest step

    def execute(self, command: Command) -> Reply[Any] | None:
        """Runs the method that is named after the command's kind, and returns this rank's own reply."""
        name = f"on_{command.kind}"
        handler = next(getattr(service, name) for service in self._services if hasattr(service, name))
        if not isinstance(command, commands.Generate):
            self._inference.kv_caches.clear()
        with autocast(self._site.device, None), torch.inference_mode(False):  # A callback may have turned either on.
            return handler(command)

    def on_train_step(self, command: commands.TrainStep) -> Reply:
        """Leaves the gradients, times the loss scale, in place for `on_optimizer_step`."""
        device = self._site.device
        data = {name: tensor for name, tensor in command.tensors.items() if name != commands.OBJECTIVE}
        forests = command.forests
        previous = self._timer
        self._timer = SpanTimer(self._site.rank, device)
        objective = self._objective_of(command)
        weights = _loss_weights(command, objective)
        round = Round(command.step, forests, data, objective, weights, self._settings.seed)
        self._accumulator.begin(command.earlier_share)

        grid = self._placement.grid
        self.params.data_parallel.begin_step(len(forests) // grid.block(self._site.rank).dp)
        stages = self.rounds.run(round, tuple(command.order), self._timer, kv_caches={})
        sums = self._objective_sums(stages)
        with self._timer.span(NORM):
            self.params.reduce_gradients()
            self._accumulator.finish(tokens=sum(forest.sample_tokens for forest in forests))
            norms = self._norms(command.norm_type)
            by_tensor = self._logical_gradients.norms(command.norm_type) if command.with_tensor_norms else norms[:0]
        metrics = self._run_callbacks(RankView(command.step, self._site.rank, self.params, command.loss_scale))

        auxiliary, (grad_norm, weight_norm, zeros), tensor_norms, *values = _to_host(
            [self._auxiliary_losses(stages), norms, by_tensor, *sums.values(), *metrics.values()]
        )
        spans = [*self._timer.spans(), *(span for span in previous.spans() if span.name == UPDATE)]
        of_objective = values[: len(sums)]
        of_callbacks = values[len(sums) :]
        statistics = RankStatistics(
            objective_sums={name: total for name, (total,) in zip(sums, of_objective, strict=True)},
            auxiliary_sums=dict(zip(AUXILIARY_LOSSES, auxiliary, strict=True)),
            grad_norm=grad_norm,
            weight_norm=weight_norm,
            zero_gradients=zeros,
            timings=Timings.of(spans, self._placement.topology.stages),
            metrics=[metric._replace(value=value) for metric, (value,) in zip(metrics, of_callbacks, strict=True)],
            tensor_norms=list(zip(self._logical_gradients.counted, tensor_norms, strict=True)) if tensor_norms else [],
        )
        return command.reply([statistics])

    def on_optimizer_step(self, command: commands.OptimizerStep) -> None:
        with self._timer.span(UPDATE), self.checkpointer.updating(command.step):
            # An optimizer or a callback may draw random numbers.
            seed_default(self._site.device, self._settings.seed, command.step)
            if command.dropped:
                self.optimizer.zero_grad()
            else:
                if command.tensor_divisors:
                    self._logical_gradients.divide(dict(command.tensor_divisors))
                self.optimizer.apply(command.lr, command.divisor)
                self.params.data_parallel.invalidate()

    def on_choose_codec(self, command: commands.ChooseCodec) -> None:
        codec = self._channels.link_encoding.codec
        if not isinstance(codec, Auto):
            raise LinkError("The edge chooses a codec, but link/codec is not auto here.")
        codec.chosen = command.name

    def on_get_trace(self, command: commands.GetTrace) -> Reply:
        return command.reply(self._timer.spans())

    def on_get_memory_demand(self, command: commands.GetMemoryDemand) -> Reply:
        device = self._site.device
        settings = self._settings
        placement = self._placement
        estimate = MemoryEstimate(
            placement, self._position.pp_rank, settings.parallelism, self._compute.precision.settings
        )
        actions = [
            step for step in self.rounds.program(command.microbatches, tuple(command.order)) if isinstance(step, Action)
        ]
        unallocated = max(0, estimate.state_bytes() - self._allocated_state_bytes())
        fixed = unallocated + estimate.workspace_bytes(self._compute.logit_rows)
        frame_tokens = None
        if placement.topology.has_link:
            frame_tokens = settings.link.max_frame_mb * 1e6 / token_bytes(settings, placement.architecture.stream_size)
        supply = memory_id(device), device.type == "cuda", free_bytes(device)
        demand = MemoryDemand(*supply, fixed, estimate.token_bytes(actions), frame_tokens)
        return command.reply([demand._replace(snapshot_bytes=self.checkpointer.snapshot_bytes)])

    @functools.cached_property
    def _logical_gradients(self) -> LogicalGradients:
        return LogicalGradients(
            self.params,
            self._placement.param_index.logical_tensors,
            self._compute.kernels.statistics,
            self._site.device,
        )

    def _allocated_state_bytes(self) -> int:
        """The memory that the buckets and the optimizer's state take so far."""
        state = (value for param in self.params.values() for value in self.optimizer.state(param.master).values())
        in_buckets = sum(bucket.allocated_bytes for bucket in self.params.data_parallel.buckets)
        return in_buckets + sum(value.nbytes for value in state if isinstance(value, Tensor))

    def _objective_of(self, command: commands.TrainStep) -> Objective | None:
        """A client on this machine may send its own. A cloud has no head and no client, and so unpickles nothing."""
        if self._objective and self._has_client and commands.OBJECTIVE in command.tensors:
            return pickle.loads(command.tensors[commands.OBJECTIVE].numpy().tobytes())
        return self._objective

    def _objective_sums(self, stages: Sequence[Stage]) -> dict[str, Tensor]:
        totals: dict[str, Tensor] = {}
        for name, total in (pair for readout in self.rounds.readouts(stages) for pair in readout.sums.items()):
            totals[name] = totals.get(name, 0) + total[None]
        return totals

    def _auxiliary_losses(self, stages: Sequence[Stage]) -> Tensor:
        losses = torch.stack([torch.stack([*stage.auxiliary.values()]) for stage in stages]).sum(dim=0)
        return losses if self._position.tp_rank == 0 else torch.zeros_like(losses)

    def _norms(self, norm_type: float) -> Tensor:
        """The gradient norm, the weight norm and the count of zero gradients, of the shards that this rank owns."""
        owned = [param for param in self.params.trained.values() if param.counted]
        gradients: list[Any] = [param.master.grad for param in owned if param.spec.has_gradient]
        weights = [param.master for param in owned if param.spec.is_weight]
        return self._compute.kernels.statistics(weights, gradients, norm_type, self._site.device)

    @torch.no_grad()
    def _run_callbacks(self, view: RankView) -> Mapping[WorkerMetric, Tensor]:
        """Each metric of the worker callbacks, with its value still on the device."""
        metrics = {}
        for name, callback in self._callbacks.items():
            for key, value in callback.after_backward(view).items():
                metric = checked(WorkerMetric, (f"{name}/{key}", callback.reduction, 0), f"worker_callbacks.{name}")
                metrics[metric] = torch.zeros(1, dtype=torch.float64, device=self._site.device).add_(value)
        return metrics


def _loss_weights(command: commands.TrainStep, objective: Objective | None) -> LossWeights:
    lengths = [length for forest in command.forests for length in forest.lengths]
    scale = command.loss_scale
    weights = LossWeights(token=scale / sum(lengths), microbatch=1 / len(command.forests))
    if objective is None:
        return weights
    counts = supervised_counts(lengths, command.tensors["targets"].numpy())
    return replace(weights, supervised=scale / sum(counts), objective=scale / objective.denominator(counts))


def _to_host(vectors: Sequence[Tensor]) -> list[list[float]]:
    """Copies them all at once, which is a step's only wait for the device."""
    joined = to_host(torch.cat(list(vectors)))
    synchronize(vectors[0].device)
    return [vector.tolist() for vector in joined.split([len(vector) for vector in vectors])]
