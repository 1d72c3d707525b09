"""The edge's end of the transport: a gRPC client that only dials out."""

import contextlib
import hashlib
import itertools
import math
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

import grpc

from framework.errors import LinkError, Outage, PeerGone, Refused
from framework.link.addresses import Access
from framework.link.transport import DESCRIBE, EXCHANGE, SERVICE, open_channel
from framework.link.wire import LONG_FRAGMENT_BYTES, Wire

_REDIAL_S, _SPAN_S = 0.25, 4.0
_TIMED_TRIPS, _SHORT_TRIP_S = 4, 0.003
"""Up to this round trip, Linux's default window of 4 MB carries over 1 GB/s."""
_HOPELESS = {
    "not in peer certificate|[Hh]ostname [Vv]erification": (
        "has no certificate that goes with link.certs for the name {name}. If it has another, set link.peer_name"
    ),
    "CERTIFICATE_VERIFY_FAILED|BAD_SIGNATURE": "has no certificate that goes with link.certs",
    "WRONG_VERSION_NUMBER": "does not speak TLS. Give it link.certs too",
    "response code 407": "cannot be reached: the proxy at {proxy} wants other credentials than those in its URL",
    "response code 403": "cannot be reached: the proxy at {proxy} forbids it. Many allow port 443 only",
}
"""gRPC gives every failed connection the status UNAVAILABLE, and the reason only within its details."""

Metadata = list[tuple[str, str]]


def refusal(access: Access, details: str) -> str | None:
    """Explains a failed connection, if trying again would not help."""
    fault = next((fault for pattern, fault in _HOPELESS.items() if re.search(pattern, details)), None)
    names = {"name": access.expected_name("cloud"), "proxy": access.proxy_address}
    return fault and f"The cloud at {access.address} {fault.format(**names)}."


class LinkClient:
    """Connects a wire to the cloud, and reconnects until it is closed. If one stream breaks, all are opened anew.

    `session` lets the cloud recognize a returning edge, and `run_id` a restarted one. With `abandon`, it only reports
    that this session has failed.
    """

    def __init__(self, wire: Wire, access: Access, session: str, abandon: bool = False, run_id: str = "") -> None:
        self._wire, self._access, self._abandon = wire, access, abandon
        host = hashlib.sha256(socket.gethostname().encode()).hexdigest()
        self._names = [("secret", access.secret), ("session", session), ("run", run_id), ("host", host)]
        self._line: Literal["short", "long"] | None = None if access.widen_at and not abandon else "long"
        """Only `link.streams=auto` measures it, at the first connection."""
        self._streams, self.last_error = access.streams, ""
        """Why the latest connection attempt failed."""
        _start(self._keep_connecting)

    def _keep_connecting(self) -> None:
        wire = self._wire
        for attempt in itertools.takewhile(lambda _: not wire.is_over, itertools.count()):
            purpose = "abandon" if self._abandon else "return" if wire.has_been_up else "join"
            connection, metadata = wire.connect(), [*self._names, ("attempt", str(attempt))]
            with open_channel(self._access, wire.timeout_s) as channel:
                try:
                    if self._line is None:
                        self._fit_line(channel)
                    call = self._call(channel, connection, [*metadata, ("purpose", purpose), ("line", str(self._line))])
                    unopened = (self._streams - 1) * ("widens" in dict(call.initial_metadata() or ()))
                    is_fast = self._is_fast()
                    for message in call:
                        wire.arrive(connection, message)
                        while unopened and next(is_fast):
                            unopened -= 1
                            _start(self._widen, connection, metadata)
                except grpc.RpcError as error:
                    self._handle_rpc_error(error.code(), error.details() or "")
            wire.disconnect(connection)
            time.sleep(_REDIAL_S)

    def _fit_line(self, channel: grpc.Channel) -> None:
        """Times a round trip. On a short line no window limits a stream, so another helps only with cores to spare."""
        describe, fastest = channel.unary_unary(f"/{SERVICE}/{DESCRIBE}"), math.inf
        try:
            for _ in range(_TIMED_TRIPS):
                started = time.perf_counter()
                describe(b"", metadata=self._names, timeout=self._wire.timeout_s)
                fastest = min(fastest, time.perf_counter() - started)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNIMPLEMENTED:  # as a cloud of the first release says
                raise
        self._line = "short" if fastest < _SHORT_TRIP_S else "long"
        if self._line == "short":
            self._wire.fragment_bytes = LONG_FRAGMENT_BYTES
            self._streams = min(self._streams, max(1, len(os.sched_getaffinity(0)) // 2))

    def _is_fast(self) -> Iterator[bool]:
        """Tells, each time that it is asked, whether the wire has lately carried enough to be worth more streams."""
        while True:
            deadline, enough = time.monotonic() + _SPAN_S, self._wire.carried_bytes + self._access.widen_at * _SPAN_S
            while time.monotonic() < deadline:
                yield self._wire.carried_bytes >= enough

    def _widen(self, connection: int, metadata: Metadata) -> None:
        """Runs one more stream. One that cannot connect has taken no fragment, and is done without."""
        wire = self._wire
        with open_channel(self._access, wire.timeout_s) as channel, contextlib.suppress(grpc.RpcError):
            is_admitted = threading.Event()
            try:
                for message in self._call(channel, connection, [*metadata, ("purpose", "widen")], is_admitted):
                    is_admitted.set()
                    wire.arrive(connection, message)
            finally:
                if is_admitted.is_set():
                    wire.disconnect(connection)

    def _call(
        self, channel: grpc.Channel, connection: int, metadata: Metadata, gate: threading.Event | None = None
    ) -> Any:
        def outgoing() -> Iterator[bytes]:
            if gate is None or gate.wait(self._wire.timeout_s):
                yield from self._wire.outgoing(connection)

        return channel.stream_stream(f"/{SERVICE}/{EXCHANGE}")(outgoing(), metadata=metadata)

    def _handle_rpc_error(self, code: grpc.StatusCode, details: str) -> None:
        cloud, self.last_error = f"The cloud at {self._access.address}", details[-200:]
        if code == grpc.StatusCode.PERMISSION_DENIED:
            self._wire.fail(Refused(f"{cloud} has turned this edge away: {details:.200}"))
        elif code == grpc.StatusCode.ABORTED and self._wire.down_s > self._wire.timeout_s / 2:
            self._wire.fail(Outage(f"{cloud} has given this job up while the link was down."))
        elif code == grpc.StatusCode.ABORTED:
            self._wire.fail(PeerGone(f"{cloud} has ended this job. Its output says why."))
        elif code == grpc.StatusCode.RESOURCE_EXHAUSTED and self._wire.is_up:  # A busy cloud sends it before that.
            self._wire.fail(LinkError(f"A message is oversized: {details:.200}"))
        elif (reason := refusal(self._access, details)) and not self._wire.has_been_up:
            self._wire.fail(Refused(reason))


def _start(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="link-dialer", daemon=True).start()
