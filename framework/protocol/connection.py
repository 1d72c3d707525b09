"""Connects the roots of two sites that have commands of their own."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from framework.errors import Interrupted, Reconfigured, Refused, Reshaped
from framework.link.addresses import Access, read_access
from framework.link.client import LinkClient
from framework.link.gateway import Gateway
from framework.link.server import LinkServer
from framework.link.turns import Turns
from framework.link.wire import Wire
from framework.protocol.handshake import check_compatibility
from framework.protocol.job import InterruptionCheck, RankJob
from framework.system.terminal import console, printable
from framework.system.versions import versions

_LINE = "line.json"
_HINT_AFTER_S = 30.0
_HINT = (
    "If the cloud is up, it may have revoked this edge's certificate. Run `horseshoe doctor` with the same link "
    "settings to check the connection."
)


def meet_separate_site(
    gateway: Gateway, job: RankJob, folder: Path, interruption: InterruptionCheck, on_hello: Callable[[bool], None]
) -> None:
    """Opens the link to a site that has a command of its own, and checks that the two are compatible."""
    access = read_access(job.settings.link)
    gateway.wire.report = console().print
    turns = None
    if job.settings.link.site == "edge":
        _dial(gateway.wire, access, job, interruption)
    else:
        turns = Turns(folder / _LINE) if job.settings.link.stay else None
        gateway.edge_name = _listen(gateway.wire, access, turns, interruption)
    console().print(printable(f"Connected to the {gateway.peer} {gateway.edge_name}".strip() + "."))
    try:
        check_compatibility(gateway, job, on_hello)
    except (Reconfigured, Reshaped):
        if turns:
            turns.put_first(gateway.edge_name)
        raise


def _listen(wire: Wire, access: Access, turns: Turns | None, interruption: InterruptionCheck) -> str:
    """Waits for an edge without a limit, and returns its name."""
    server = LinkServer(wire, access, versions(), turns)
    console().print(printable(f"Waiting for an edge on {access.address}, with mutual TLS."))
    while not _is_up(wire, interruption):
        pass
    if turns:
        turns.leave(server.edge_name)
    threading.Thread(target=server.watch, name="link-watcher", daemon=True).start()
    return server.edge_name


def _dial(wire: Wire, access: Access, job: RankJob, interruption: InterruptionCheck) -> None:
    """Tries for `trainer.timeout_s`, or for as long as the cloud keeps this edge in line."""
    say = console().print
    client = LinkClient(wire, access, job.session, run_id=job.run_id)
    route = f" through the proxy at {access.proxy_address}" if access.proxy else ""
    say(printable(f"Waiting for the cloud at {access.address}{route}, with mutual TLS."))
    place = ""
    has_hinted = False
    while not _is_up(wire, interruption):
        if client.place != place:
            place = client.place
            say(f"The cloud is busy. This edge is number {place} in line.")
        silent_s = time.monotonic() - client.answered_at
        if silent_s > _HINT_AFTER_S and not has_hinted:
            say(printable(f"No answer yet ({client.last_error}). {_HINT}"))
            has_hinted = True
        if silent_s > wire.timeout_s:
            raise Refused(
                f"The cloud at {access.address} did not answer within trainer.timeout_s={wire.timeout_s:g} "
                f"({client.last_error}). {_HINT}"
            )


def _is_up(wire: Wire, interruption: InterruptionCheck) -> bool:
    if wire.wait_until_up(0.2):
        return True
    if stop := interruption():
        raise Interrupted(stop.reason)
    return False
