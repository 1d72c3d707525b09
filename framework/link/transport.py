"""What the two ends of the gRPC transport share: the service's names, the options, and how a channel is opened."""

import base64
import time
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

import grpc

from framework.link.addresses import Access
from framework.link.wire import FRAGMENT_BYTES, HEADER, LONG_FRAGMENT_BYTES

SERVICE = "horseshoe.Link"
EXCHANGE = "Exchange"
"""The method that carries a stream of a wire."""
DESCRIBE = "Describe"
"""The method that returns the cloud's protocol and versions."""
UPLOAD = "Upload"
DOWNLOAD = "Download"
"""With these two methods, `horseshoe doctor` measures the rate."""

Metadata = list[tuple[str, str]]


def open_channel(access: Access, timeout_s: float) -> grpc.Channel:
    """Opens a channel to the cloud, which has a TCP connection of its own."""
    settings = [*options(timeout_s), ("grpc.enable_http_proxy", 0)]
    credentials = access.credentials
    if credentials is None:
        return grpc.insecure_channel(access.address, options=settings)
    settings.append(("grpc.ssl_target_name_override", access.expected_name("cloud")))
    target = access.address
    if access.proxy:  # gRPC's own proxy support allows no `@` in a password, and reads `no_proxy` differently.
        headers = "\n".join(f"{name}:{value}" for name, value in proxy_headers(access).items())
        settings += [("grpc.http_connect_server", target), ("grpc.http_connect_headers", headers)]
        target = str(access.proxy_address)
    pems = (pem.encode() for pem in (credentials.authority, credentials.key, credentials.certificate))
    return grpc.secure_channel(target, grpc.ssl_channel_credentials(*pems), settings)


def round_trip_s(channel: grpc.Channel, metadata: Metadata, timeout_s: float) -> float:
    """Returns the shortest of a few round trips to the cloud."""
    describe = channel.unary_unary(f"/{SERVICE}/{DESCRIBE}")
    trips = []
    for _ in range(5):
        started = time.perf_counter()
        describe(b"", timeout_s, metadata)
        trips.append(time.perf_counter() - started)
    return min(trips)


def proxy_headers(access: Access) -> dict[str, str]:
    if not (access.proxy and access.proxy.username):
        return {}
    login = unquote_to_bytes(f"{access.proxy.username}:{access.proxy.password or ''}")
    return {"Proxy-Authorization": f"Basic {base64.b64encode(login).decode()}"}


def options(timeout_s: float) -> list[tuple[str, int | str]]:
    """Returns the gRPC options. Keep-alives detect a connection that died silently, and keep a NAT mapping open."""
    timeout_ms = int(1e3 * min(20.0, timeout_s / 3))
    return [
        ("grpc.max_receive_message_length", HEADER.size + LONG_FRAGMENT_BYTES),
        # By default gRPC reads in small pieces, and opens its window by guesses at the delay.
        ("grpc.http2.max_frame_size", 2 * LONG_FRAGMENT_BYTES),
        ("grpc.http2.lookahead_bytes", 32 * FRAGMENT_BYTES),
        ("grpc.http2.bdp_probe", 0),
        ("grpc.experimental.tcp_read_chunk_size", FRAGMENT_BYTES),
        ("grpc.experimental.tcp_min_read_chunk_size", FRAGMENT_BYTES // 4),
        ("grpc.keepalive_time_ms", timeout_ms // 2),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.min_reconnect_backoff_ms", timeout_ms),  # which is how long one attempt may take
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_retries", 0),
        ("grpc.so_reuseport", 0),
    ]


def padding() -> Iterator[bytes]:
    """Yields messages of zeros for ever, which grow so that they suit a slow link as well as a fast one."""
    size = 1 << 14
    while True:
        size = min(FRAGMENT_BYTES, size * 9 // 8)
        yield bytes(size)
