"""Tries the way from the edge to a waiting cloud, one hurdle after another. It starts no job there."""

import contextlib
import http.client
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from pydantic import BaseModel, ValidationError

from framework.errors import Refused
from framework.link import transport
from framework.link.addresses import Access
from framework.link.client import refusal
from framework.link.handshake import PROTOCOL, other_release
from framework.system.versions import versions

_METADATA = [("session", "doctor")]
_PINGS, _RATE_S = 5, 3.0
_COMPARED = "horseshoe", "torch", "megatron-core"


class _Description(BaseModel):
    protocol: int
    versions: dict[str, str]
    busy: bool


def diagnose(access: Access, timeout_s: float) -> Iterator[tuple[str, str]]:
    """Yields the name of each hurdle that is cleared, with what was found. It raises `Refused` at the first fault."""
    first_hop = access.proxy_address or access.address
    host, _, port = first_hop.rpartition(":")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Refused(f"The name {host} is not known here ({error}). Check link.address and https_proxy.") from None
    yield "name", f"{host} is {', '.join(dict.fromkeys(str(each[4][0]) for each in found))}"
    _connect(access, first_hop, timeout_s)
    yield "proxy", f"{first_hop} lets this edge through" if access.proxy else "none is used"
    yield "port", f"{access.address} accepts connections"

    with transport.open_channel(access, timeout_s) as channel:
        cloud = _describe(channel, access, timeout_s)
        yield "TLS", f"both certificates are accepted, the cloud's as {access.expected_name('cloud')}"
        if cloud.protocol != PROTOCOL:
            raise Refused(other_release("cloud", cloud.protocol))
        ours = versions()
        pairs = (f"{name} {ours.get(name)} here and {cloud.versions.get(name)!s:.40} there" for name in _COMPARED)
        yield "versions", "; ".join([f"protocol {PROTOCOL} at both", *pairs])
        round_trip = min(_seconds(lambda: _describe(channel, access, timeout_s)) for _ in range(_PINGS))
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
            way = f" through the proxy at {first_hop}" * bool(access.proxy)
            raise Refused(
                f"Nothing answers at {access.address}{way}: {error!s:.200}. The cloud listens once it prints that it "
                "is waiting for an edge. If it has, look at link.address, firewalls and https_proxy."
            ) from None


def _describe(channel: grpc.Channel, access: Access, timeout_s: float) -> _Description:
    call = channel.unary_unary(f"/{transport.SERVICE}/{transport.DESCRIBE}")
    try:
        return _Description.model_validate_json(call(b"", timeout_s, _METADATA))
    except ValidationError:
        raise Refused(f"What answers at {access.address} is not Horseshoe.") from None
    except grpc.RpcError as error:
        details, cloud = error.details() or "", f"The cloud at {access.address}"
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            raise Refused(f"{cloud} runs an older release of Horseshoe, which this one cannot work with.") from None
        if error.code() == grpc.StatusCode.PERMISSION_DENIED:
            raise Refused(f"{cloud} has turned this edge away: {details:.200}") from None
        cause = "Its authority.pem may not vouch for this edge"
        raise Refused(refusal(access, details) or f"{cloud} has hung up. {cause} ({details[-200:]}).") from None


def _seconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _rate(access: Access, timeout_s: float, method: str) -> float:
    """The bytes a second over all the streams, once the first half of the time has been left to TCP's slow start."""
    counted_from, path = time.monotonic() + _RATE_S / 2, f"/{transport.SERVICE}/{method}"

    def carried(_: int) -> int:
        total = 0
        with transport.open_channel(access, timeout_s) as channel, contextlib.suppress(grpc.RpcError, ValueError):
            if method == transport.UPLOAD:
                sizes = map(int, channel.stream_stream(path)(transport.padding(), _RATE_S, _METADATA))
            else:
                sizes = map(len, channel.unary_stream(path)(b"", _RATE_S, _METADATA))
            for size in sizes:  # until the call's deadline
                total += size * (time.monotonic() > counted_from)
        return total

    with ThreadPoolExecutor(access.streams) as threads:
        return sum(threads.map(carried, range(access.streams))) / (_RATE_S / 2)
