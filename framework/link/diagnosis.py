"""Checks the connection from the edge to a waiting cloud, for `horseshoe doctor`. It starts no job there."""

import contextlib
import http.client
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
from pydantic import BaseModel, ValidationError

from framework.errors import Refused
from framework.link import transport
from framework.link.addresses import Access
from framework.link.client import refusal
from framework.link.handshake import PROTOCOL, protocol_mismatch
from framework.system.versions import versions

_METADATA = [("session", "doctor")]
_RATE_S = 3.0
_COMPARED = "horseshoe", "torch", "megatron-core"


class _Description(BaseModel):
    protocol: int
    versions: dict[str, str]
    busy: bool


def diagnose(access: Access, timeout_s: float) -> Iterator[tuple[str, str]]:
    """Yields the name and the result of each check that passes. Raises `Refused` at the first that fails."""
    first_hop = access.proxy_address or access.address
    host, _, port = first_hop.rpartition(":")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Refused(f"The name {host} cannot be resolved ({error}). Check link.address and https_proxy.") from None
    yield "name", f"{host} is {', '.join(dict.fromkeys(str(each[4][0]) for each in found))}"
    _connect(access, first_hop, timeout_s)
    yield "proxy", f"{first_hop} lets this edge through" if access.proxy else "none is used"
    yield "port", f"{access.address} accepts connections"

    with transport.open_channel(access, timeout_s) as channel:
        describe = channel.unary_unary(f"/{transport.SERVICE}/{transport.DESCRIBE}")
        try:
            cloud = _Description.model_validate_json(describe(b"", timeout_s, _METADATA))
            round_trip = transport.round_trip_s(channel, _METADATA, timeout_s)
        except ValidationError:
            raise Refused(f"The server at {access.address} is not Horseshoe.") from None
        except grpc.RpcError as error:
            guess = (
                f"The cloud at {access.address} closed the connection. It may have revoked this edge's certificate, or "
                "its authority.pem may not accept this edge"
            )
            raise Refused(refusal(access, error) or f"{guess} ({str(error.details())[-200:]}).") from None
    yield "TLS", f"both certificates are accepted, the cloud's as {access.expected_name('cloud')}"
    if cloud.protocol != PROTOCOL:
        raise Refused(protocol_mismatch("cloud", cloud.protocol))
    ours = versions()
    pairs = (f"{name} {ours.get(name)} here and {cloud.versions.get(name)!s:.40} there" for name in _COMPARED)
    yield "versions", "; ".join([f"protocol {PROTOCOL} at both", *pairs])
    yield "delay", f"{round_trip * 500:.3g} ms one way"
    if cloud.busy:
        yield "rate", "not measured, since the cloud is in a job"
        return
    up, down = (_rate(access, timeout_s, method) * 8e-6 for method in (transport.UPLOAD, transport.DOWNLOAD))
    yield "rate", f"{up:,.0f} Mbit/s to the cloud and {down:,.0f} from it, with link.streams={access.streams}"


def _connect(access: Access, first_hop: str, timeout_s: float) -> None:
    with contextlib.closing(http.client.HTTPConnection(first_hop, timeout=timeout_s)) as connection:
        if access.proxy:
            connection.set_tunnel(access.address, headers=transport.proxy_headers(access))
        try:
            connection.connect()
        except (OSError, http.client.HTTPException) as error:
            route = f" through the proxy at {first_hop}" if access.proxy else ""
            raise Refused(
                f"Nothing answers at {access.address}{route}: {error!s:.200}. The cloud listens once it prints that it "
                "is waiting for an edge. If it has, check link.address, firewalls and https_proxy."
            ) from None


def _rate(access: Access, timeout_s: float, method: str) -> float:
    """Measures the bytes per second over all streams. The first half of the time is left to TCP's slow start."""
    counted_from = time.monotonic() + _RATE_S / 2
    path = f"/{transport.SERVICE}/{method}"

    def carried(_: int) -> int:
        total = 0
        with transport.open_channel(access, timeout_s) as channel, contextlib.suppress(grpc.RpcError, ValueError):
            if method == transport.UPLOAD:
                sizes = map(int, channel.stream_stream(path)(transport.padding(), _RATE_S, _METADATA))
            else:
                sizes = map(len, channel.unary_stream(path)(b"", _RATE_S, _METADATA))
            for size in sizes:  # until the call's deadline
                if time.monotonic() > counted_from:
                    total += size
        return total

    with ThreadPoolExecutor(access.streams) as threads:
        return sum(threads.map(carried, range(access.streams))) / (_RATE_S / 2)
