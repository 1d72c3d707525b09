"""The launcher group under torchrun, which starts one launcher per rank."""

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
from cryptography.fernet import Fernet

from framework.errors import RunFailed, UserError
from framework.launch.cluster.launcher_group import LauncherGroup, StoreLost
from framework.launch.cluster.rendezvous import LOOPBACK, StoreRendezvous, own_address
from framework.launch.cluster.store_keys import KeyPair

_POLL_S = 0.02
_HEARTBEAT_S = 0.25
_SILENCE_S = 60.0
_ARRIVAL_S = 600.0
"""torchrun starts its workers together, so they differ only in how long their imports take."""
_LEAVE_S = 5.0


class TorchrunLauncherGroup(LauncherGroup):
    """Launchers that exchange encrypted JSON and heartbeats through torchrun's store, which asks for no login."""

    def __init__(self) -> None:
        store, self.rank, self.world_size = next(dist.rendezvous("env://"))
        self._ranks = range(self.world_size)
        self._agent = os.getppid()
        self.prints_errors = os.environ["LOCAL_RANK"] == "0"
        generation, self._key = self._find_generation(store)
        self._prefix = f"horseshoe/{generation}"
        self._cipher = Fernet(self._key)
        self._store: Any = dist.PrefixStore(self._prefix, store)
        self._exchanges = 0
        self._attempt = 0
        self._last_heartbeat: dict[int, tuple[int, float]] = {}
        self._left = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._send_heartbeat, name="launcher-heartbeat", daemon=True)
        self._heartbeat_thread.start()

    def ours(self, ranks: range) -> range:
        return ranks[self.rank : self.rank + 1]

    def all_gather(self, value: Any) -> list[Any]:
        """Waits for as long as the others send heartbeats, since the leader may have much to download and tokenize."""
        self._exchanges += 1
        keys = [f"shared/{self._exchanges}/{rank}" for rank in self._ranks]
        with self._store_errors():
            self._store.set(keys[self.rank], self._encrypt(value))
            while not self._store.check(keys):
                if gone := [rank for rank in self._read("left") if not self._store.check([keys[rank]])]:
                    raise UserError(
                        f"Rank {gone[0]} has ended without joining this job. Its output says why; or else its "
                        "command has fewer jobs. Give every machine the same command."
                    )
                absent = next((rank for rank in self._ranks if not self._store.check([keys[rank]])), self.rank)
                if self._silent_s(absent) > _SILENCE_S:
                    raise RunFailed(f"Rank {absent} is gone: its launcher sent no heartbeat for {_SILENCE_S:g} s.")
                time.sleep(_POLL_S)
            return [self._decrypt(value) for value in self._store.multi_get(keys)]

    def post(self, topic: str, notice: Any) -> None:
        with self._store_errors():
            self._store.append(f"notices/{self._attempt}/{topic}", self._encrypt(notice) + "\n")

    def notices(self, topic: str) -> list[Any]:
        with self._store_errors():
            return self._read(f"notices/{self._attempt}/{topic}")

    @contextlib.contextmanager
    def rendezvous(self, timeout_s: float) -> Iterator[StoreRendezvous]:
        self._attempt += 1
        self._store.set_timeout(timedelta(seconds=timeout_s))
        host = os.environ["MASTER_ADDR"]
        port = int(os.environ["MASTER_PORT"])
        # On the store's own machine, its name often points to a loopback address, which no other can reach.
        others = [address for address in self.all_gather(own_address(host)) if not ip_address(address).is_loopback]
        address = own_address(others[0] if others and ip_address(own_address(host)).is_loopback else host)
        if os.environ.get("LOCAL_WORLD_SIZE") == str(self.world_size):  # All are on this machine.
            address = LOOPBACK
        yield StoreRendezvous(host, port, f"{self._prefix}/ranks/{self._attempt}", address, timeout_s, self._key)

    def silent_neighbor(self, limit_s: float) -> int | None:
        neighbor = (self.rank + 1) % len(self._ranks)
        with self._store_errors():
            return neighbor if self._silent_s(neighbor) > limit_s else None

    @property
    def is_orphaned(self) -> bool:
        return os.getppid() != self._agent

    def leave(self) -> None:
        """Waits for the leader to finish its report. torchrun ends all workers as soon as one exits with an error."""
        with contextlib.suppress(dist.DistError):
            self._store.append("left", self._encrypt(self.rank) + "\n")
            _wait_until(lambda: 0 in self._read("left") or self._silent_s(0) > _LEAVE_S, math.inf)
            _wait_until(lambda: len(self._read("left")) == len(self._ranks), _LEAVE_S)
        self._left.set()
        self._heartbeat_thread.join()

    def _send_heartbeat(self) -> None:
        with contextlib.suppress(dist.DistError):
            while not self._left.wait(_HEARTBEAT_S):
                self._store.add(f"beats/{self.rank}", 1)

    def _silent_s(self, rank: int) -> float:
        beats = self._store.add(f"beats/{rank}", 0)
        if rank not in self._last_heartbeat or beats != self._last_heartbeat[rank][0]:
            self._last_heartbeat[rank] = beats, time.monotonic()
        return time.monotonic() - self._last_heartbeat[rank][1]

    def _read(self, key: str) -> list[Any]:
        return list(map(self._decrypt, self._store.get(key).splitlines())) if self._store.check([key]) else []

    def _encrypt(self, value: Any) -> str:
        return self._cipher.encrypt(json.dumps(value).encode()).decode()

    def _decrypt(self, encrypted: bytes) -> Any:
        return json.loads(self._cipher.decrypt(encrypted))

    def _find_generation(self, store: dist.Store) -> tuple[str, str]:
        """Returns a name and a key for this start of the workers. torchrun keeps its store's contents over a restart.

        Each rank asks with a fresh public key, and trusts only the answer to that.
        """
        own = KeyPair()
        if not self.is_leader:
            store.set(f"horseshoe/question/{self.rank}", own.public)
            if _wait_until(lambda: store.check([f"horseshoe/answer/{own.public}"]), _ARRIVAL_S):
                generation, leader, encrypted_key = store.get(f"horseshoe/answer/{own.public}").decode().split()
                store.add(f"horseshoe/{generation}/arrived", 1)
                return generation, own.cipher_with(leader).decrypt(encrypted_key).decode()
            raise RunFailed(f"Rank 0 did not start within {_ARRIVAL_S:g} s.")

        generation = secrets.token_hex(8)
        key = Fernet.generate_key()

        def answer_all() -> bool:
            for question in (f"horseshoe/question/{rank}" for rank in self._ranks[1:]):
                if store.check([question]):
                    asker = store.get(question).decode()
                    encrypted_key = own.cipher_with(asker).encrypt(key).decode()
                    store.set(f"horseshoe/answer/{asker}", f"{generation} {own.public} {encrypted_key}")
            return store.add(f"horseshoe/{generation}/arrived", 0) == len(self._ranks) - 1

        if not _wait_until(answer_all, _ARRIVAL_S):
            raise RunFailed(f"Not all {len(self._ranks)} ranks started within {_ARRIVAL_S:g} s.")
        return generation, key.decode()

    @contextlib.contextmanager
    def _store_errors(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            reason = str(error).splitlines()[0]
            raise StoreLost(f"torchrun's store on {os.environ['MASTER_ADDR']} is gone: {reason}") from None


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_S)
    return True
