"""Notices that a launcher sends to the other site once its ranks are gone. Silence would look like an outage."""

import contextlib
import secrets

from framework.errors import HorseshoeError, PeerGone
from framework.link.addresses import address_and_credentials
from framework.link.gateway import Gateway
from framework.link.handshake import greet
from framework.link.transport import Access, LinkClient, LinkServer
from framework.link.wire import Wire
from framework.settings import LinkSettings

_BRIEF_S, _RESTART_S, _HELLO_BYTES = 2.0, 30.0, 1 << 20


def notify_failure(settings: LinkSettings, session: str) -> None:
    """Tells the other site that this site's ranks have failed."""
    wire = Wire(settings, _RESTART_S, _HELLO_BYTES)
    with contextlib.suppress(HorseshoeError), contextlib.closing(wire):
        access = Access(*address_and_credentials(settings))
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
        LinkClient(wire, Access(*address_and_credentials(settings)), secrets.token_hex())
        if wire.wait_until_up(_RESTART_S):
            greet(Gateway(wire, [], "cloud"), {"goodbye": True})
