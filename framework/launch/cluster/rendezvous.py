"""The rendezvous of a run's ranks: each site's `torch.distributed` store, and the address of the link."""

import ipaddress
import json
import os
import secrets
import socket
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as dist
from cryptography.fernet import Fernet

from framework.link.addresses import Access
from framework.link.certificates import Credentials, issue
from framework.link.client import LinkClient
from framework.link.server import LinkServer
from framework.link.wire import Wire

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class LocalRendezvous:
    """A rendezvous on one machine, through files in a folder that only its owner can read."""

    folder: Path
    timeout_s: float

    def store(self, site: str) -> dist.Store:
        _bind_gloo(LOOPBACK)
        store = dist.FileStore(str(self.folder / site), -1)
        store.set_timeout(timedelta(seconds=self.timeout_s))
        return store

    def connect(self, wire: Wire, site: str, streams: int) -> None:
        """Connects the link on loopback. A secret keeps other local processes from posing as the edge."""
        _connect_link(self.store("link"), wire, site, LOOPBACK, streams, cipher=None)


@dataclass(frozen=True)
class StoreRendezvous:
    """A rendezvous across machines, through torchrun's TCP store."""

    host: str
    port: int
    prefix: str
    address: str
    """The address at which the other machines reach this one."""
    timeout_s: float
    key: str = field(repr=False)
    """The launchers' key, for what must not be in the store as plain text."""

    def store(self, site: str) -> dist.Store:
        _bind_gloo(self.address)
        store = dist.TCPStore(self.host, self.port, timeout=timedelta(seconds=self.timeout_s))
        return dist.PrefixStore(f"{self.prefix}/{site}", store)

    def connect(self, wire: Wire, site: str, streams: int) -> None:
        """Connects the link with certificates that are made for this run, since it may leave the machine."""
        host = f"[{self.address}]" if ":" in self.address else self.address
        _connect_link(self.store("link"), wire, site, host, streams, Fernet(self.key))


def _connect_link(store: dist.Store, wire: Wire, site: str, host: str, streams: int, cipher: Fernet | None) -> None:
    """The cloud listens on a free port and puts its address and credentials in the store. The edge then dials it.

    A store that others can read comes with a `cipher`, and then the link has TLS.
    """
    if site == "cloud":
        edge, cloud = issue(days=3650) if cipher else (None, None)
        secret = secrets.token_hex()
        address = LinkServer(wire, Access(f"{host}:0", cloud, secret)).address
        invitation = json.dumps([address, edge and asdict(edge), secret]).encode()
        store.set("invitation", (cipher.encrypt(invitation) if cipher else invitation).decode())
    else:
        invitation = store.get("invitation")
        address, credentials, secret = json.loads(cipher.decrypt(invitation) if cipher else invitation)
        access = Access(address, credentials and Credentials(**credentials), secret, streams=streams)
        LinkClient(wire, access, secrets.token_hex())


def own_address(peer: str) -> str:
    """Returns the address from which this machine reaches `peer`. Connecting a datagram socket sends nothing."""
    family, _, _, _, target = min(socket.getaddrinfo(peer, 1, type=socket.SOCK_DGRAM))
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return probe.getsockname()[0]


def _bind_gloo(address: str) -> None:
    """Binds gloo to the interface with `address`. By default it follows the host name, which is often unreachable."""
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            if ipaddress.ip_address(address).is_loopback:  # NCCL would listen on the machine's network instead.
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
