"""Launchers that torchrun has started, one a rank. They talk through its store, in JSON."""

import contextlib
import json
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

import torch.distributed as dist

from framework.errors import RunFailed, UserError
from framework.launch.launcher_group import LauncherGroup
from framework.launch.rendezvous import StoreRendezvous, own_address

_POLL_S, _HEARTBEAT_S, _SILENCE_S = 0.02, 0.25, 60.0
_ARRIVAL_S = 600.0
"""torchrun starts its workers together, so they differ only in how long their imports take."""
_FAREWELL_S = 5.0


class TorchrunLauncherGroup(LauncherGroup):
    def __init__(self) -> None:
        store, self.rank, self.world_size = next(dist.rendezvous("env://"))
        self._ranks = range(self.world_size)
        self.prints_errors = os.environ["LOCAL_RANK"] == "0"
        self._prefix = f"horseshoe/{self._find_generation(store)}"
        self._store: Any = dist.PrefixStore(self._prefix, store)
        self._exchanges = self._meeting = 0
        self._heard: dict[int, tuple[int, float]] = {}
        self._left, self._heart = (
            threading.Event(),
            threading.Thread(target=self._send_heartbeat, name="crew-beat", daemon=True),
        )
        self._heart.start()

    def ours(self, ranks: range) -> range:
        return ranks[self.rank : self.rank + 1]

    def share(self, value: Any) -> list[Any]:
        """It waits for as long as the others live, since the leader may have much to download and to tokenise."""
        self._exchanges += 1
        keys = [f"shared/{self._exchanges}/{rank}" for rank in self._ranks]
        with self._reaching():
            self._store.set(keys[self.rank], json.dumps(value))
            while not self._store.check(keys):
                if gone := [rank for rank in self._read("left") if not self._store.check([keys[rank]])]:
                    raise UserError(
                        f"Rank {gone[0]} has ended without joining this job. Its output says why; or else its "
                        "command has fewer jobs. Give every machine the same command."
                    )
                absent = next((rank for rank in self._ranks if not self._store.check([keys[rank]])), self.rank)
                if self._silent_s(absent) > _SILENCE_S:
                    raise RunFailed(f"Rank {absent} has gone: its launcher was silent for {_SILENCE_S:g} s.")
                time.sleep(_POLL_S)
            return [json.loads(value) for value in self._store.multi_get(keys)]

    def post(self, topic: str, notice: Any) -> None:
        with self._reaching():
            self._store.append(f"notices/{self._meeting}/{topic}", json.dumps(notice) + "\n")

    def notices(self, topic: str) -> list[Any]:
        with self._reaching():
            return self._read(f"notices/{self._meeting}/{topic}")

    @contextlib.contextmanager
    def rendezvous(self, timeout_s: float) -> Iterator[StoreRendezvous]:
        self._meeting += 1
        self._store.set_timeout(timedelta(seconds=timeout_s))
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        # On the store's own machine, its name often points to a loopback address, which no other can reach.
        others = [address for address in self.share(own_address(host)) if not ip_address(address).is_loopback]
        address = own_address(others[0] if others and ip_address(own_address(host)).is_loopback else host)
        yield StoreRendezvous(host, port, f"{self._prefix}/ranks/{self._meeting}", address, timeout_s)

    def silent_neighbor(self, limit_s: float) -> int | None:
        neighbour = (self.rank + 1) % len(self._ranks)
        with self._reaching():
            return neighbour if self._silent_s(neighbour) > limit_s else None

    def leave(self) -> None:
        """Waits for the leader, whom torchrun would end in mid-report as soon as one of us exits with an error."""
        with contextlib.suppress(dist.DistError):
            self._store.append("left", f"{self.rank}\n")
            _wait(lambda: 0 in self._read("left") or self._silent_s(0) > _FAREWELL_S, math.inf)
            _wait(lambda: len(self._read("left")) == len(self._ranks), _FAREWELL_S)
        self._left.set()
        self._heart.join()

    def _send_heartbeat(self) -> None:
        with contextlib.suppress(dist.DistError):
            while not self._left.wait(_HEARTBEAT_S):
                self._store.add(f"beats/{self.rank}", 1)

    def _silent_s(self, rank: int) -> float:
        beats = self._store.add(f"beats/{rank}", 0)
        if rank not in self._heard or beats != self._heard[rank][0]:
            self._heard[rank] = beats, time.monotonic()
        return time.monotonic() - self._heard[rank][1]

    def _read(self, key: str) -> list[Any]:
        return list(map(json.loads, self._store.get(key).splitlines())) if self._store.check([key]) else []

    def _find_generation(self, store: dist.Store) -> str:
        """A name for this start of the workers. torchrun keeps its store over a restart, with all that is in it.

        So each rank asks with a fresh token, and trusts only the answer to that.
        """
        token = secrets.token_hex(8)
        if not self.is_leader:
            store.set(f"horseshoe/question/{self.rank}", token)
            if _wait(lambda: store.check([f"horseshoe/answer/{token}"]), _ARRIVAL_S):
                generation = store.get(f"horseshoe/answer/{token}").decode()
                store.add(f"horseshoe/{generation}/arrived", 1)
                return generation
            raise RunFailed(f"Rank 0 did not turn up within {_ARRIVAL_S:g} s.")

        def answer_all() -> bool:
            for question in (f"horseshoe/question/{rank}" for rank in self._ranks[1:]):
                if store.check([question]):
                    store.set(f"horseshoe/answer/{store.get(question).decode()}", token)
            return store.add(f"horseshoe/{token}/arrived", 0) == len(self._ranks) - 1

        if not _wait(answer_all, _ARRIVAL_S):
            raise RunFailed(f"Not all {len(self._ranks)} ranks turned up within {_ARRIVAL_S:g} s.")
        return token

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            reason = str(error).splitlines()[0]
            raise RunFailed(f"torchrun's store on {os.environ['MASTER_ADDR']} has gone: {reason}") from None


def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return met
