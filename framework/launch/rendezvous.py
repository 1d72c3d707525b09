"""How the ranks of a run on one machine find each other: through files in a folder that only we can read."""

import secrets
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from framework.link.wire import Wire


@dataclass(frozen=True)
class LocalRendezvous:
    folder: Path
    timeout_s: float

    def store(self, site: str) -> dist.Store:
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
