"""The edge's end of the transport: a gRPC client. The edge never listens on a port."""

import contextlib
import hashlib
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator

import grpc

from framework.errors import LinkError, Outage, PeerGone, Refused
from framework.link.addresses import Access
from framework.link.transport import EXCHANGE, SERVICE, Metadata, open_channel, round_trip_s
from framework.link.wire import LONG_FRAGMENT_BYTES, Wire

_RETRY_S = 0.25
_RATE_WINDOW_S = 4.0
_SHORT_TRIP_S = 0.003
"""Up to this round trip, Linux's default window of 4 MB carries over 1 GB/s."""
_PERMANENT_FAULTS = {
    "not in peer certificate|[Hh]ostname [Vv]erification": (
        "has no certificate that matches link.certs for the name {name}. If it has another name, set link.peer_name"
    ),
    "CERTIFICATE_VERIFY_FAILED|BAD_SIGNATURE": "has no certificate that matches link.certs",
    "WRONG_VERSION_NUMBER": "does not speak TLS. Give it link.certs too",
    "response code 407": "cannot be reached: the proxy at {proxy} rejects the credentials in its URL",
    "response code 403": "cannot be reached: the proxy at {proxy} forbids it. Many proxies allow port 443 only",
}
"""gRPC gives every failed connection the status UNAVAILABLE, and the reason only within its details."""


def refusal(access: Access, error: grpc.RpcError) -> str | None:
    """Explains a failed call, if trying again would not help."""
    details = error.details() or ""
    if error.code() == grpc.StatusCode.PERMISSION_DENIED:
        return f"The cloud at {access.address} rejected this edge: {details:.200}"
    for pattern, template in _PERMANENT_FAULTS.items():
        if re.search(pattern, details):
            fault = template.format(name=access.expected_name("cloud"), proxy=access.proxy_address)
            return f"The cloud at {access.address} {fault}."
    return None


class LinkClient:
    """Connects a wire to the cloud, and reconnects until it is closed. If one stream breaks, all are reopened.

    `session` lets the cloud recognize a returning edge, and `run_id` a restarted one. With `abandon`, it only reports
    that this session has failed.
    """

    def __init__(self, wire: Wire, access: Access, session: str, abandon: bool = False, run_id: str = "") -> None:
        self._wire = wire
        self._access = access
        self._abandon = abandon
        host = hashlib.sha256(socket.gethostname().encode()).hexdigest()
        self._identity = [("secret", access.secret), ("session", session), ("run", run_id), ("host", host)]
        self._needs_tuning = bool(access.widen_at) and not abandon  # only under `link.streams=auto`
        self._streams = access.streams
        self.last_error = ""
        """Why the latest connection attempt failed."""
        self.place = ""
        """Its place in the cloud's line, if it has had to wait."""
        self.answered_at = time.monotonic()
        """When it was last told that, or else when it began to dial."""
        _start(self._keep_connecting)

    def _keep_connecting(self) -> None:
        while not self._wire.is_over:
            connection = self._wire.connect()
            with open_channel(self._access, self._wire.timeout_s) as channel:
                try:
                    if self._needs_tuning:
                        self._tune(channel)
                    self._run_first_stream(channel, connection)
                except grpc.RpcError as error:
                    self._handle_rpc_error(error)
            self._wire.disconnect(connection)
            time.sleep(_RETRY_S)

    def _tune(self, channel: grpc.Channel) -> None:
        """Adapts to a low latency, where TCP's window limits no stream and more streams need more cores."""
        if round_trip_s(channel, self._identity, self._wire.timeout_s) < _SHORT_TRIP_S:
            self._wire.fragment_bytes = LONG_FRAGMENT_BYTES
            self._streams = min(self._streams, max(1, len(os.sched_getaffinity(0)) // 2))
        self._needs_tuning = False

    def _run_first_stream(self, channel: grpc.Channel, connection: int) -> None:
        """Runs a connection's first stream, and opens the others once it has reached the rate `widen_at`."""
        wire = self._wire
        purpose = "abandon" if self._abandon else "return" if wire.has_been_up else "join"
        unopened = self._streams - 1
        window_end = 0.0
        for message in self._call(channel, connection, purpose, wire.outgoing(connection)):
            wire.arrive(connection, message)
            if time.monotonic() >= window_end:
                window_end = time.monotonic() + _RATE_WINDOW_S
                enough_bytes = wire.carried_bytes + self._access.widen_at * _RATE_WINDOW_S
            while unopened and wire.carried_bytes >= enough_bytes:
                unopened -= 1
                _start(self._run_extra_stream, connection)

    def _run_extra_stream(self, connection: int) -> None:
        """Runs one more stream. It takes no fragment until the cloud has accepted it, so a failure loses nothing."""
        wire = self._wire
        is_accepted = threading.Event()

        def outgoing() -> Iterator[bytes]:
            if is_accepted.wait(wire.timeout_s):
                yield from wire.outgoing(connection)

        with open_channel(self._access, wire.timeout_s) as channel, contextlib.suppress(grpc.RpcError):
            try:
                for message in self._call(channel, connection, "widen", outgoing()):
                    is_accepted.set()
                    wire.arrive(connection, message)
            finally:
                if is_accepted.is_set():
                    wire.disconnect(connection)

    def _call(self, channel: grpc.Channel, connection: int, purpose: str, outgoing: Iterator[bytes]) -> Iterable[bytes]:
        line = "short" if self._wire.fragment_bytes == LONG_FRAGMENT_BYTES else "long"
        metadata: Metadata = [*self._identity, ("attempt", str(connection)), ("purpose", purpose), ("line", line)]
        return channel.stream_stream(f"/{SERVICE}/{EXCHANGE}")(outgoing, metadata=metadata)

    def _handle_rpc_error(self, error: grpc.RpcError) -> None:
        wire = self._wire
        code = error.code()
        reason = refusal(self._access, error)
        self.last_error = (error.details() or "")[-200:]
        if code == grpc.StatusCode.FAILED_PRECONDITION and self.last_error.isdecimal():
            self.place = self.last_error
            self.answered_at = time.monotonic()
        elif code == grpc.StatusCode.ABORTED and wire.down_s > wire.timeout_s / 2:
            wire.fail(Outage(f"The cloud at {self._access.address} gave up this job while the link was down."))
        elif code == grpc.StatusCode.ABORTED:
            wire.fail(PeerGone(f"The cloud at {self._access.address} has ended this job. Its output says why."))
        elif code == grpc.StatusCode.RESOURCE_EXHAUSTED and wire.is_up:  # Before that, it means a busy cloud.
            wire.fail(LinkError(f"A message is oversized: {self.last_error}"))
        elif reason and (code == grpc.StatusCode.PERMISSION_DENIED or not wire.has_been_up):
            wire.fail(Refused(reason))


def _start(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="link-dialer", daemon=True).start()
