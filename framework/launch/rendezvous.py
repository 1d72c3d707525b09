"""How the ranks of a run find each other."""

import json
import os
import secrets
import socket
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as dist

from framework.link.certificates import Credentials, issue
from framework.link.wire import Wire

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class LocalRendezvous:
    """On one machine: through files in a folder that only we can read."""

    folder: Path
    timeout_s: float

    def store(self, site: str) -> dist.Store:
        _bind_gloo(_LOOPBACK)
        store = dist.FileStore(str(self.folder / site), -1)
        store.set_timeout(timedelta(seconds=self.timeout_s))
        return store

    def connect(self, wire: Wire, site: str) -> None:
        """The cloud takes any free port. The secret keeps other local processes from posing as the edge."""
        store = self.store("link")
        if site == "cloud":
            secret = secrets.token_hex()
            store.set("invitation", f"{wire.listen(secret)} {secret}")
        else:
            address, secret = store.get("invitation").decode().split()
            wire.dial(address, secret, self.timeout_s)


@dataclass(frozen=True)
class StoreRendezvous:
    """On several machines: through torchrun's store."""

    host: str
    port: int
    prefix: str
    address: str
    """At which the others reach this machine."""
    timeout_s: float

    def store(self, site: str) -> dist.Store:
        _bind_gloo(self.address)
        store = dist.TCPStore(self.host, self.port, timeout=timedelta(seconds=self.timeout_s))
        return dist.PrefixStore(f"{self.prefix}/{site}", store)

    def connect(self, wire: Wire, site: str) -> None:
        """The link may leave the machine, so it gets certificates that are made for this run."""
        store = self.store("link")
        if site == "cloud":
            edge, cloud = issue(days=365)
            address = wire.listen("", self.address, cloud)
            store.set("invitation", json.dumps([address, asdict(edge)]))
        else:
            address, credentials = json.loads(store.get("invitation"))
            wire.dial(address, "", self.timeout_s, Credentials(**credentials))


def own_address(peer: str) -> str:
    """The one from which this machine reaches `peer`. Connecting a datagram socket sends nothing."""
    family, _, _, _, target = min(socket.getaddrinfo(peer, 1, type=socket.SOCK_DGRAM))
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return probe.getsockname()[0]


def _bind_gloo(address: str) -> None:
    """Left alone, gloo listens wherever the host's name points, which is often an address that nobody can reach."""
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
