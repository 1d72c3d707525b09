"""One rank's share of each command."""

import functools
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from framework.errors import LinkError
from framework.link.frames import Frame
from framework.model.architecture import EMBEDDING
from framework.model.rank_model import RankModel
from framework.model.weights import initializer
from framework.optim.norms import statistics
from framework.optim.optimizer import Updater
from framework.pipeline.executor import Executor
from framework.pipeline.site import Site
from framework.pipeline.stage import Round, Stage
from framework.pipeline.stopwatch import Stopwatch
from framework.pipeline.wiring import Wiring
from framework.schedules.actions import forward_only, parse_order
from framework.schedules.checker import check
from framework.schedules.programs import Program
from framework.schedules.spans import NORM, UPDATE
from framework.trainer.job import RankJob
from framework.trainer.reports import timings


class Worker:
    """All ranks of a site serve each command together. What the root returns is the site's reply."""

    def __init__(self, job: RankJob, site: Site, wiring: Wiring) -> None:
        self._site, self._placement, self._topology = site, job.placement, job.placement.topology
        architecture = job.source.architecture
        initial = initializer(job.source, job.weight_files, job.settings.seed)
        self.model = RankModel(architecture, job.placement.parts(site.rank), initial, site.alone, site.device)
        self.updater = Updater(self.model.weights.values(), job.settings.optimizer.algorithm)
        self._stopwatch = Stopwatch(site.rank, site.device)  # of the latest step
        self._executor = Executor(self._topology, wiring.channels, architecture.hidden_size)
        self._program = functools.lru_cache(maxsize=16)(self._checked_program)

        ends = self._topology.stage_ranks[0], self._topology.stage_ranks[-1]
        apart = architecture.share_embeddings_and_output_weights and ends[0] != ends[1]
        group = site.device_group(ends) if apart else None
        self._tied_group = group if site.rank in ends else None

    def serve(self, command: Frame) -> Frame | None:
        handlers: dict[str, Callable[..., Frame | None]] = {
            "introduce": self._introduce,
            "step": functools.partial(self._step, command.tensors),
            "apply": self._apply,
            "evaluate": functools.partial(self._evaluate, command.tensors),
            "export": self._export,
            "trace": self._trace,
        }
        if command.kind not in handlers:
            raise LinkError(f"There is no command {command.kind!r:.40}.")
        return handlers[command.kind](**command.fields)

    def _introduce(self) -> Frame:
        rank = self._site.rank
        return self._collect(
            [{"site": self._placement.site(rank), "rank": rank, "host": socket.gethostname(), "pid": os.getpid()}]
        )

    def _step(
        self, data: Mapping[str, Tensor], step: int, lengths: list[list[int]], order: list[str], norm_type: float
    ) -> Frame:
        """Leaves the gradients in place for `apply`."""
        last_update = [span for span in self._stopwatch.spans() if span.name == UPDATE]
        self._stopwatch = Stopwatch(self._site.rank, self._site.device)
        program = self._program(len(lengths), tuple(order))
        loss = self._play(program, Round(step, True, lengths, data), self._stopwatch)
        with self._stopwatch.span(NORM):
            self.model.finish_gradients()
            if self._tied_group:
                dist.all_reduce(self.model.weights[EMBEDDING].grad, group=self._tied_group)
            counted = [weight for name, weight in self.model.weights.items() if name not in self.model.copies]
            numbers = torch.cat([loss[None], statistics(counted, norm_type, self._site.device)]).tolist()
        return self._report(numbers + timings([*last_update, *self._stopwatch.spans()], self._topology.stages))

    def _apply(self, lr: float, clip_coef: float, dropped: bool) -> None:
        """Has no reply, so the leader can start the next step while the verdict is still on its way."""
        with self._stopwatch.span(UPDATE):
            if dropped:
                self.updater.discard()
            else:
                self.updater.apply(lr, clip_coef)

    def _evaluate(self, data: Mapping[str, Tensor], step: int, lengths: list[list[int]]) -> Frame:
        unread = Stopwatch(self._site.rank, self._site.device)
        loss = self._play(self._program(len(lengths), None), Round(step, False, lengths, data), unread)
        return self._report([float(loss)])

    def _export(self, name: str) -> Frame:
        holder = self._placement.holder(name)
        tensors = {name: self.model.weights[name].detach().cpu()} if holder == self._site.rank else {}
        return self._site.fetch(Frame("weights", {}, tensors), holder)

    def _trace(self) -> Frame:
        return self._collect(self._stopwatch.spans())

    def _play(self, program: Program, round: Round, stopwatch: Stopwatch) -> Tensor:
        stages = {stage: Stage(chunk, round, self._site.device) for stage, chunk in self.model.chunks.items()}
        self._executor.play(program, stages, round, stopwatch)
        return stages[max(stages)].loss

    def _checked_program(self, microbatches: int, lines: tuple[str, ...] | None) -> Program:
        """Without an order, the program of an evaluation."""
        order = forward_only(self._topology, microbatches) if lines is None else parse_order(lines)
        return check(order, self._topology, microbatches, training=lines is not None)[self._site.rank]

    def _report(self, numbers: list[float]) -> Frame:
        return Frame("report", {"rows": self._site.gather(torch.tensor(numbers, dtype=torch.float64))})

    def _collect(self, rows: Sequence[Any]) -> Frame:
        frames = [self._site.fetch(Frame("report", {"rows": list(rows)}), rank) for rank in self._site.ranks]
        return Frame("report", {"rows": [row for frame in frames for row in frame.fields["rows"]]})
