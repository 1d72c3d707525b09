"""Notices that a launcher sends to the other site once its ranks are gone. Silence would look like an outage."""

import contextlib
import secrets
from dataclasses import replace

from framework.config.settings import LinkSettings
from framework.errors import HorseshoeError, PeerGone
from framework.link.addresses import read_access
from framework.link.client import LinkClient
from framework.link.gateway import Gateway
from framework.link.handshake import greet
from framework.link.server import LinkServer
from framework.link.wire import Wire

_BRIEF_S = 2.0
_RESTART_S = 30.0
_HELLO_BYTES = 1 << 20


def notify_failure(settings: LinkSettings, session: str) -> None:
    """Tells the other site that this site's ranks have failed."""
    wire = Wire(settings, _RESTART_S, _HELLO_BYTES)
    with contextlib.suppress(HorseshoeError), contextlib.closing(wire):
        access = replace(read_access(settings), streams=1)
        if settings.site == "edge":
            LinkClient(wire, access, session, abandon=True)
            wire.wait_until_up(_BRIEF_S)
        else:
            wire.fail(PeerGone("This job is over."))
            LinkServer(wire, access).has_told.wait(_BRIEF_S)


def dismiss_cloud(settings: LinkSettings) -> None:
    """Tells a cloud that waits for the next job of a sweep that there is none."""
    wire = Wire(settings, _RESTART_S, _HELLO_BYTES)
    with contextlib.suppress(HorseshoeError), contextlib.closing(wire):
        LinkClient(wire, replace(read_access(settings), streams=1), secrets.token_hex())
        if wire.wait_until_up(_RESTART_S):
            greet(Gateway(wire, [], "cloud"), {"goodbye": True})
