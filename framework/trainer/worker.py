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
from framework.devices import autocast, free_bytes, memory_id, synchronize
from framework.errors import LinkError
from framework.link.codecs import token_bytes
from framework.link.frames import Frame, understood
from framework.memory import Demand, Footprint
from framework.model.chunk import ChunkOptions
from framework.model.microbatch import Past, Shares
from framework.model.ops.kernels import Runtime, WeightCopies
from framework.model.pieces import Piece
from framework.model.randomness import seed_default
from framework.model.rank_model import RankModel
from framework.optim.holdings import Holdings
from framework.optim.optimizer import Updater
from framework.pipeline.executor import Executor, Replica
from framework.pipeline.gauge import peak_flops
from framework.pipeline.groups import Groups
from framework.pipeline.site import Site
from framework.pipeline.stage import Round, Stage
from framework.pipeline.stopwatch import Stopwatch
from framework.pipeline.wiring import Wiring
from framework.run_folder import rank_entry
from framework.schedules.actions import Action, forward_only, parse_order
from framework.schedules.checker import check
from framework.schedules.programs import Program
from framework.schedules.spans import NORM, UPDATE
from framework.settings import Count, LuLora
from framework.trainer.compute import Compute
from framework.trainer.job import RankJob
from framework.trainer.storage import Storage
from framework.trainer.tallies import timings

_Lengths = Annotated[list[Annotated[list[Count], Field(min_length=1)]], Field(min_length=1)]


class Worker:
    """All ranks of a site serve each command together. What the root returns is the site's reply."""

    def __init__(self, job: RankJob, site: Site, groups: Groups, wiring: Wiring, compute: Compute) -> None:
        placement, parallelism, architecture = job.placement, job.settings.parallelism, job.source.architecture
        self._site, self._placement, self._wiring, self._compute = site, placement, wiring, compute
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
        self.model = RankModel(placement.inventory, placement.parts(self._position.pp_rank), options)
        self.holdings = Holdings(self.model, placement, site, groups, precision, parallelism.zero_stage)
        trained = [(holding.master, holding.weight) for holding in self.holdings.trained.values()]
        local_lr = job.settings.peft.local_lr if isinstance(job.settings.peft, LuLora) else 0.0
        self.updater = Updater(trained, job.settings.optimizer.algorithm, local_lr, compute.kernels.optimizer_step)
        self.storage, self._seed = Storage(job, site, self.holdings, self.updater), job.settings.seed

        self._stopwatch = Stopwatch(site.rank, site.device)  # of the latest step
        self._pasts: dict[int, Past] = {}  # by replica, during generation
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
            **self.storage.handlers(command.tensors),
        }
        if command.kind not in handlers:
            raise LinkError(f"There is no command {command.kind!r:.40}.")
        if command.kind != "generate":
            self._pasts = {}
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
        for holding in self.holdings.values():
            state = [value for value in self.updater.state(holding.master).values() if isinstance(value, Tensor)]
            held += holding.master.nbytes + sum(tensor.nbytes for tensor in state)
            held += holding.parameter.nbytes * (holding.parameter.dtype != holding.master.dtype)
        return held

    def _describe(self) -> Frame:
        return self._site.collect([(name, str(holding.communication_dtype)) for name, holding in self.holdings.items()])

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
        previous, self._stopwatch = self._stopwatch, Stopwatch(self._site.rank, self._site.device)
        supervised_tokens = int((data["targets"] != IGNORED).sum()) if data else 1
        shares = Shares(token=loss_scale / sum(map(sum, lengths)), microbatch=1 / len(lengths))
        round = Round(step, lengths, data, loss_scale / supervised_tokens, self._seed, shares)
        self.holdings.zero_gradients()
        losses = self._losses(self._play(round, tuple(order), self._stopwatch))
        with self._stopwatch.span(NORM):
            self.holdings.sum_gradients()
            counted = [holding for holding in self.holdings.trained.values() if holding.counted]
            gradients: list[Any] = [holding.master.grad for holding in counted if holding.weight.learns == "backprop"]
            weights = [holding.master for holding in counted]
            numbers = torch.cat(
                [losses, self._compute.kernels.statistics(weights, gradients, norm_type, self._site.device)]
            )
        spans = [*self._stopwatch.spans(), *(span for span in previous.spans() if span.name == UPDATE)]
        return self._report(numbers.cpu().tolist() + timings(spans, self._placement.topology.stages))

    def _apply(self, step: int, lr: float, divisor: float, dropped: bool) -> None:
        """Has no reply, so the leader can start the next step while the verdict is still on its way."""
        with self._stopwatch.span(UPDATE), self.storage.updating(step):
            seed_default(self._site.device, self._seed, step)  # for an optimizer or a callback that draws
            if dropped:
                self.updater.discard()
            else:
                self.updater.apply(lr, divisor)
                self.holdings.follow_masters()

    def _evaluate(self, data: Mapping[str, Tensor], step: int, lengths: _Lengths) -> Frame:
        unread = Stopwatch(self._site.rank, self._site.device)
        loss = self._losses(self._play(Round(step, lengths, data, None), None, unread))[0]
        self.holdings.sharding.end_round()
        synchronize(self._site.device)
        return self._report([float(loss)])

    def _generate(self, data: Mapping[str, Tensor], step: int, lengths: _Lengths, goes_on: bool) -> Frame:
        """The next token of each sample. Unless it `goes_on` from the round before, these are new prompts."""
        if not goes_on:
            self._pasts = {replica: Past([0] * len(lengths[0])) for replica in self._wiring.channels}
        if not self._pasts or any(len(past.lengths) != len(lengths[0]) for past in self._pasts.values()):
            raise LinkError("A round of generation goes on from none.")
        stages = self._play(Round(step, lengths, data, None), None, Stopwatch(self._site.rank, self._site.device))
        self.holdings.sharding.end_round()
        for past in self._pasts.values():
            past.lengths = [old + new for old, new in zip(past.lengths, lengths[0], strict=True)]
        return self._site.collect([token for stage in stages for token in stage.chosen])

    def _export(self, name: str) -> Frame:
        """The root puts the parameter together from its pieces."""
        if name not in self._placement.inventory or self._placement.owners(name)[0] not in self._site.ranks:
            raise LinkError(f"This site does not hold {name!r:.80}.")
        own = {name: self.holdings[name].value.cpu()} if name in self.holdings else {}
        frames = {rank: self._site.fetch(Frame("weights", {}, own), rank) for rank in self._placement.owners(name)}
        if self._site.rank != self._site.root:
            return Frame("weights")
        whole = torch.empty(self._placement.inventory[name].shape, dtype=self._compute.precision.param_dtype)
        pieces = {self._placement.piece(name, rank): frame.tensors[name] for rank, frame in frames.items()}
        Piece.whole(whole.shape).fill(whole, pieces)
        return Frame("weights", {}, {name: whole})

    def _hash(self) -> Frame:
        """Of each piece that another rank holds too."""
        rows = []
        for name, holding in self.holdings.items():
            if self._placement.has_copies(name):
                digest = hashlib.sha256()
                for tensor in {tensor.dtype: tensor for tensor in (holding.master.detach(), holding.value)}.values():
                    digest.update(tensor.cpu().view(torch.uint8).numpy().data)
                rows.append((name, self._site.rank, digest.hexdigest()))
        return self._site.collect(rows)

    def _trace(self) -> Frame:
        return self._site.collect(self._stopwatch.spans())

    def _play(self, round: Round, order: tuple[str, ...] | None, stopwatch: Stopwatch) -> list[Stage]:
        microbatches, device = len(round.lengths) // self._placement.grid.replicas, self._site.device
        self.largest = list(max(round.lengths, key=sum))
        # No codec takes less than a bit for a value.
        largest = sum(self.largest) * self._placement.architecture.hidden_size / 8
        if len(round.lengths) % self._placement.grid.replicas or (not round.data and largest > self._frame_bytes):
            raise LinkError("The lengths of a round do not fit the replicas, or link.max_frame_mb.")
        replicas = []
        for replica, channels in self._wiring.channels.items():
            part = round.part(replica * microbatches, (replica + 1) * microbatches)
            part = replace(part, past=self._pasts.get(replica))
            stages = {stage: Stage(self.model, stage, part, device) for stage in self.model.chunks}
            replicas.append(Replica(part, stages, channels))
        self.holdings.sharding.begin_round()
        self._executor.play(self._program(microbatches, order), replicas, stopwatch)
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
        name: understood(parameters[name].annotation, value, f"The {name} of the command {command.kind}")
        for name, value in command.fields.items()
    }
