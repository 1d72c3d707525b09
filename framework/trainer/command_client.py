"""How the leader's commands reach all ranks of both sites, and what their replies may hold."""

import math
import time
from typing import Any

import torch

from framework.data.batches import Packed
from framework.errors import LinkError
from framework.layout.memory import Demand
from framework.link.frames import Frame, validated
from framework.protocol.job import CLOUD_STOPPING, REGROWING
from framework.protocol.step_statistics import FIRST_COUNT
from framework.settings import Positive
from framework.worker.rank import Rank

_ROWS = {
    "introduce": list[dict[str, str | int]],
    **dict.fromkeys(["step", "evaluate"], list[list[float]]),
    **dict.fromkeys(["describe", "open", "check", "probe", "load", "tidy"], list[tuple[str, str]]),
    "demand": list[Demand],
    "gauge": list[Positive],
    "generate": list[int],
    "hash": list[tuple[str, int, str]],
    "trace": list[tuple[int, str, float, float]],
    "saved": list[tuple[bool, str | None]],
}


class CommandClient:
    """A command has the arguments of the method of `Worker` or `Storage` that serves it."""

    def __init__(self, leader: Rank, ranks: int) -> None:
        self.leader, self._gateway, self._ranks = leader, leader.gateway, ranks
        self.interruption: str | None = None
        """The cloud's reason, if it has asked for a stop."""

    def tell(self, kind: str, packed: Packed | None = None, **fields: Any) -> Frame | None:
        """Of a batch, the cloud learns the lengths. Tokens and targets stay in the leader's site."""
        data = {}
        if packed:
            fields["lengths"] = packed.lengths
            data = {"tokens": torch.from_numpy(packed.tokens), "targets": torch.from_numpy(packed.targets)}
        if self._gateway:
            self._gateway.send(Frame(kind, fields))
        return self.leader.serve(Frame(kind, fields, data))

    def ask(self, kind: str, packed: Packed | None = None, **fields: Any) -> list[Any]:
        """The rows of all ranks' replies."""
        own = self.tell(kind, packed, **fields)
        assert own is not None
        rows = validated(_ROWS[kind], own.fields["rows"], f"The reply to {kind}")
        return rows + self._clouds_rows(kind, self._gateway.receive(), rows) if self._gateway else rows

    def ask_cloud(self, command: Frame) -> Frame:
        assert self._gateway is not None
        self._gateway.send(command)
        return self._gateway.receive()

    def uptime(self) -> float:
        """A clock that stands still while the link is down."""
        return self._gateway.wire.uptime() if self._gateway else time.monotonic()

    def _clouds_rows(self, kind: str, reply: Frame, edges: list[Any]) -> list[Any]:
        if "stop" in reply.fields:
            self.interruption = REGROWING if reply.fields["stop"] == "regrow" else CLOUD_STOPPING
        rows = validated(_ROWS[kind], reply.fields.get("rows"), f"The reply to {kind}")
        if kind in ("step", "evaluate"):
            if list(map(len, edges + rows)) != [len(edges[0])] * self._ranks:
                raise LinkError(f"The reply to {kind} is malformed: it has not one whole row a rank.")
            # The cloud has no head, and so no loss. Its norms may be anything; its counts and times may not.
            if any(row[0] or not all(0 <= number < math.inf for number in row[FIRST_COUNT:]) for row in rows):
                raise LinkError(f"The reply to {kind} is malformed: it has numbers that the cloud cannot have.")
        return rows
