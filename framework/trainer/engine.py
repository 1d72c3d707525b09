"""The whole model as the leader sees it. Each method is a command to all ranks of both sites."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from framework.data.batches import Packed, pack_prompts
from framework.errors import LinkError
from framework.layout.memory import Demand
from framework.link.frames import Frame
from framework.link.handshake import LinkQuality, measure
from framework.protocol.job import RankJob
from framework.protocol.step_statistics import StepStatistics
from framework.schedules import Order
from framework.schedules.actions import format_order
from framework.schedules.spans import Span
from framework.system.devices import synchronize
from framework.trainer.command_client import CommandClient
from framework.worker.rank import Rank

_EXPORTS_UNDER_WAY = 8


class Engine:
    def __init__(self, job: RankJob, leader: Rank) -> None:
        self._job, self._leader, self._gateway = job, leader, leader.gateway
        self.peak_lr = leader.worker.optimizer.peak_lr
        self.commands = CommandClient(leader, len(job.assignments))
        self.ranks: list[dict[str, Any]] = self.commands.ask("introduce")
        # By now every rank has built its model, and the link has the machine to itself.
        self.link = measure(self._gateway) if self._gateway else LinkQuality()
        given = job.settings.trainer.peak_tflops
        self.peak_flops: float = given * 1e12 * len(job.assignments) if given else sum(self.commands.ask("gauge"))
        """Of all the ranks together."""

    @property
    def link_bytes(self) -> int:
        return self._gateway.bytes if self._gateway else 0

    def demands(self, order: Order) -> list[Demand]:
        """Each rank's free memory, and its needs for steps of this order."""
        microbatches = 1 + max(action.microbatch for action in order[0])
        return self.commands.ask("demand", order=format_order(order), microbatches=microbatches)

    def synchronize(self) -> None:
        """Waits until the leader's device has applied the update."""
        synchronize(self._leader.site.device)

    def step(self, step: int, packed: Packed, order: Order, norm_type: float, loss_scale: float) -> StepStatistics:
        """Computes the gradients. `apply` must follow."""
        lines = format_order(order)
        rows = self.commands.ask("step", packed, step=step, order=lines, norm_type=norm_type, loss_scale=loss_scale)
        return StepStatistics.combine(rows, norm_type, loss_scale)

    def apply(self, step: int, lr: float, divisor: float, dropped: bool) -> None:
        """`divisor` both unscales and clips the gradients."""
        self.commands.tell("apply", step=step, lr=lr, divisor=divisor, dropped=dropped)

    def hashes(self) -> list[tuple[str, int, str]]:
        """A parameter, a rank and a digest, for each piece that more than one rank holds."""
        return self.commands.ask("hash")

    def communication_dtypes(self) -> dict[str, torch.dtype]:
        """Of each parameter's gradient, by its global name."""
        return {name: getattr(torch, dtype.removeprefix("torch.")) for name, dtype in self.commands.ask("describe")}

    def evaluate(self, step: int, packed: Packed) -> float:
        """The loss, summed over the supervised tokens."""
        return sum(loss for (loss,) in self.commands.ask("evaluate", packed, step=step))

    def generate(
        self, step: int, prompts: Sequence[Sequence[int]], max_tokens: int, stops: Collection[int]
    ) -> list[list[int]]:
        """One round a token. Replicas must keep in step, so all get the same prompts."""
        answers: list[list[int]] = [[] for _ in prompts]
        fresh, unfinished = prompts, set(range(len(prompts)))
        for number in range(max_tokens):
            packed = pack_prompts(fresh, self._job.placement.grid.replicas)
            chosen = self.commands.ask("generate", packed, step=step, continues=number > 0)[: len(prompts)]
            for index in unfinished:
                answers[index].append(chosen[index])
            if not (unfinished := {index for index in unfinished if chosen[index] not in stops}):
                break
            fresh = [[token] for token in chosen]
        return answers

    def trace(self) -> list[Span]:
        """What each rank did in the latest step, by the leader's clock."""
        spans = []
        for span in itertools.starmap(Span, self.commands.ask("trace")):
            ahead = 0.0 if span.rank in self._leader.site.ranks else self.link.clock_offset_s
            spans.append(span._replace(start=span.start - ahead, end=span.end - ahead))
        return spans

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """All that trains, by global name and in model order. Give no other command until it is exhausted."""
        param_index, dtype = self._job.source.param_index, getattr(torch, self._job.settings.precision.param_dtype)
        names = param_index.trained
        remote = [name for name in names if self._job.placement.owners(name)[0] not in self._leader.site.ranks]
        requests = (Frame("export", {"name": name}) for name in remote)
        for name in names:
            if self._gateway and name in remote:
                # Some requests are always under way, to hide the link's delay.
                for request in itertools.islice(requests, _EXPORTS_UNDER_WAY if name == remote[0] else 1):
                    self._gateway.send(request)
                reply: Frame | None = self._gateway.receive()
            else:
                reply = self._leader.serve(Frame("export", {"name": name}))
            shapes = {key: (tensor.shape, tensor.dtype) for key, tensor in reply.tensors.items()} if reply else {}
            if reply is None or shapes != {name: (param_index[name].shape, dtype)}:
                raise LinkError(f"The reply to an export of {name} holds something else.")
            yield name, reply.tensors[name]

    def stop(self) -> None:
        self.commands.tell("stop")
