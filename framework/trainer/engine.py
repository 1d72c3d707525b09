"""The whole model as the leader sees it. Each method is a command to all ranks of both sites."""

import itertools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from framework.checkpoints.folders import CHUNK_BYTES, part_files, read_chunk
from framework.data.batches import Packed
from framework.errors import LinkError
from framework.link.frames import Frame, as_bytes, as_tensor, understood
from framework.link.handshake import LinkQuality, measure
from framework.schedules import Order
from framework.schedules.actions import format_order
from framework.schedules.spans import Span
from framework.trainer.job import CLOUD_STOPPING, REGROWING, RankJob
from framework.trainer.rank import Rank
from framework.trainer.reports import StepReport

_EXPORTS_UNDER_WAY = 8
_MOST_BYTES_A_PARAMETER = 64
_ROWS = {
    "introduce": list[dict[str, str | int]],
    **dict.fromkeys(["step", "evaluate"], list[list[float]]),
    **dict.fromkeys(["describe", "open", "check", "probe", "load", "tidy"], list[tuple[str, str]]),
    "hash": list[tuple[str, int, str]],
    "trace": list[tuple[int, str, float, float]],
    "saved": list[tuple[bool, str | None]],
}
"""What the reply to each command holds."""


class Engine:
    def __init__(self, job: RankJob, leader: Rank) -> None:
        self._job, self._leader, self._gateway = job, leader, leader.gateway
        self.peak_lr = leader.worker.updater.peak_lr
        self.interruption: str | None = None
        """The cloud's reason, if it has asked for a stop."""
        self.ranks: list[dict[str, Any]] = self._ask("introduce")
        # By now every rank has built its model, and the link has the machine to itself.
        self.link = measure(self._gateway) if self._gateway else LinkQuality()

    @property
    def link_bytes(self) -> int:
        return self._gateway.bytes if self._gateway else 0

    def uptime(self) -> float:
        """A clock that stands still while the link is down."""
        return self._gateway.wire.uptime() if self._gateway else time.monotonic()

    def step(self, step: int, packed: Packed, order: Order, norm_type: float, loss_scale: float) -> StepReport:
        """Computes the gradients. `apply` must follow."""
        lines = format_order(order)
        rows = self._ask("step", packed, step=step, order=lines, norm_type=norm_type, loss_scale=loss_scale)
        return StepReport.combine(rows, norm_type, loss_scale)

    def apply(self, step: int, lr: float, divisor: float, dropped: bool) -> None:
        """`divisor` both unscales and clips the gradients."""
        self._tell("apply", step=step, lr=lr, divisor=divisor, dropped=dropped)

    def hashes(self) -> list[tuple[str, int, str]]:
        """A parameter, a rank and a digest, for each piece that more than one rank holds."""
        return self._ask("hash")

    def wire_dtypes(self) -> dict[str, torch.dtype]:
        """Of each parameter's gradient, by its global name."""
        return {name: getattr(torch, dtype.removeprefix("torch.")) for name, dtype in self._ask("describe")}

    def evaluate(self, step: int, packed: Packed) -> float:
        """The loss, summed over the supervised tokens."""
        return sum(loss for (loss,) in self._ask("evaluate", packed, step=step))

    def trace(self) -> list[Span]:
        """What each rank did in the latest step, by the leader's clock."""
        spans = []
        for span in itertools.starmap(Span, self._ask("trace")):
            ahead = 0.0 if span.rank in self._leader.site.ranks else self.link.clock_offset_s
            spans.append(span._replace(start=span.start - ahead, end=span.end - ahead))
        return spans

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Every parameter by its global name, in model order. Give no other command until it is exhausted."""
        names = self._job.source.family.parameter_names(self._job.source.architecture)
        dtype = getattr(torch, self._job.settings.precision.param_dtype)
        remote = [name for name in names if self._job.placement.owners(name)[0] not in self._leader.site.ranks]
        requests = (Frame("export", {"name": name}) for name in remote)
        for request in itertools.islice(requests, _EXPORTS_UNDER_WAY):  # to hide the link's delay
            self._send(request)
        for name in names:
            if self._gateway and name in remote:
                reply: Frame | None = self._gateway.receive()
                for request in itertools.islice(requests, 1):
                    self._send(request)
            else:
                reply = self._leader.serve(Frame("export", {"name": name}))
            shapes = {key: (tensor.shape, tensor.dtype) for key, tensor in reply.tensors.items()} if reply else {}
            if reply is None or shapes != {name: (self._job.source.architecture.shape(name), dtype)}:
                raise LinkError(f"The reply to an export of {name} holds something else.")
            yield name, reply.tensors[name]

    def check(self, name: str, stamp: str) -> list[tuple[str, str]]:
        """A site and a reason for each rank that cannot load this checkpoint."""
        return self._ask("check", name=name, stamp=stamp)

    def open(self, run_ids: Sequence[str], attempt: str) -> list[tuple[str, str]]:
        """A site and a reason, if the cloud does not know this run."""
        return self._ask("open", run_ids=list(run_ids), attempt=attempt)

    def load(self, step: int, initial: bool) -> None:
        self._ask("load", step=step, initial=initial)

    def save(self, step: int, enclosures: Mapping[str, bytes], in_background: bool) -> None:
        self._leader.worker.storage.enclosures = enclosures
        self._tell("save", step=step, in_background=in_background)

    def saved(self) -> tuple[bool, str | None]:
        """Whether a site is still saving, and what has gone wrong."""
        busy, failures = zip(*self._ask("saved"), strict=True)
        return any(busy), next(filter(None, failures), None)

    def tidy(self, remove: list[str], rescues: list[str] | None) -> None:
        self._ask("tidy", remove=remove, rescues=rescues)

    def probe(self) -> list[tuple[str, str]]:
        """A site and a reason for each rank that could not save."""
        return self._ask("probe")

    def cloud_part(self, name: str) -> Iterator[tuple[str, int, bytes]]:
        """The files of the cloud's part of a checkpoint, chunk by chunk."""
        room = _MOST_BYTES_A_PARAMETER * sum(
            map(self._job.placement.parameters, range(self._job.placement.topology.ranks))
        )
        listing = self._ask_cloud(Frame("list", {"name": name})).fields.get("rows")
        for file in understood(list[str], listing, "The reply to list"):
            for number in itertools.count():
                reply = self._ask_cloud(Frame("fetch", {"name": name, "file": file, "number": number}))
                yield file, number, (chunk := as_bytes(reply.tensors))
                if (room := room - len(chunk)) < -CHUNK_BYTES:
                    raise LinkError("The cloud's part of a checkpoint is larger than any could be.")
                if len(chunk) < CHUNK_BYTES:
                    break

    def restore_cloud_part(self, name: str, copy: Path) -> None:
        for file in part_files(copy):
            for number in range((copy / file).stat().st_size // CHUNK_BYTES + 1):
                chunk = {"bytes": as_tensor(read_chunk(copy, file, number))}
                self._ask_cloud(Frame("put", {"name": name, "file": file, "number": number}, chunk))
        self._ask_cloud(Frame("put", {"name": name, "file": None, "number": 0}))

    def stop(self) -> None:
        self._tell("stop")

    def _ask(self, kind: str, packed: Packed | None = None, **fields: Any) -> list[Any]:
        """The rows of all ranks' replies."""
        replies = [self._tell(kind, packed, **fields), self._gateway.receive() if self._gateway else None]
        if replies[1] and (reason := replies[1].fields.get("stop")) in (REGROWING, CLOUD_STOPPING):
            self.interruption = reason
        rows = [understood(_ROWS[kind], reply.fields.get("rows"), f"The reply to {kind}") for reply in replies if reply]
        if kind in ("step", "evaluate"):
            widths = [len(row) for site in rows for row in site]
            if widths != widths[:1] * len(self._job.seats):
                raise LinkError(f"The reply to {kind} is malformed: it has not one whole row a rank.")
            # The cloud has no head, and so no loss. Its norms may be anything; its counts and times may not.
            if any(row[0] or not all(0 <= n < math.inf for n in row[3:]) for site in rows[1:] for row in site):
                raise LinkError(f"The reply to {kind} is malformed: it has numbers that the cloud cannot have.")
        return [row for site in rows for row in site]

    def _ask_cloud(self, command: Frame) -> Frame:
        assert self._gateway is not None
        self._gateway.send(command)
        return self._gateway.receive()

    def _tell(self, kind: str, packed: Packed | None = None, **fields: Any) -> Frame | None:
        """Of a batch, the cloud learns the lengths. Tokens and targets stay in the leader's site."""
        data = {}
        if packed:
            fields["lengths"] = packed.lengths
            data = {"tokens": torch.from_numpy(packed.tokens), "targets": torch.from_numpy(packed.targets)}
        self._send(Frame(kind, fields))
        return self._leader.serve(Frame(kind, fields, data))

    def _send(self, frame: Frame) -> None:
        if self._gateway:
            self._gateway.send(frame)
