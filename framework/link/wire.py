"""One gRPC stream that carries bytes both ways. The edge dials; the cloud listens."""

import hmac
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from framework.errors import LinkError
from framework.link.certificates import CLOUD_NAME, Credentials
from framework.settings import LinkSettings

_SERVICE, _METHOD = "horseshoe.Link", "Exchange"
_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.so_reuseport", 0),
]


class Wire:
    """`send` never blocks. With a delay or a rate, each message leaves when it would have arrived."""

    def __init__(self, settings: LinkSettings) -> None:
        self._delay = settings.delay_ms / 1e3
        self._seconds_per_byte = 8 / (settings.mbit_per_s * 1e6) if settings.mbit_per_s else 0.0
        self._free_at = 0.0
        self._outgoing: queue.SimpleQueue[tuple[float, bytes] | None] = queue.SimpleQueue()
        self._incoming: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._ended = threading.Event()
        self._release: Callable[[], object] = lambda: None

    def send(self, data: bytes) -> None:
        """Messages queue for the wire's rate, but not for its delay: they overlap in flight."""
        self._free_at = max(self._free_at, time.monotonic()) + len(data) * self._seconds_per_byte
        self._outgoing.put((self._free_at + self._delay, data))

    def __iter__(self) -> Iterator[bytes]:
        """The incoming messages, until the stream ends."""
        return iter(self._incoming.get, None)

    def close(self) -> None:
        """Sends what is queued, and gives the other site a moment to hang up too."""
        self._outgoing.put(None)
        self._ended.wait(timeout=5 + 2 * self._delay)
        self._release()

    def dial(self, address: str, secret: str, timeout_s: float, credentials: Credentials | None = None) -> None:
        if credentials:
            pems = (pem.encode() for pem in (credentials.authority, credentials.key, credentials.certificate))
            options = [*_OPTIONS, ("grpc.ssl_target_name_override", CLOUD_NAME)]
            channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(*pems), options)
        else:
            channel = grpc.insecure_channel(address, options=_OPTIONS)
        try:
            grpc.channel_ready_future(channel).result(timeout=timeout_s)
        except grpc.FutureTimeoutError:
            raise LinkError(f"The cloud at {address} did not answer within {timeout_s:g} s.") from None
        call = channel.stream_stream(f"/{_SERVICE}/{_METHOD}")
        self._release = channel.close
        self._collect(call(self._departures(), metadata=[("secret", secret)]))

    def listen(self, secret: str, host: str = "127.0.0.1", credentials: Credentials | None = None) -> str:
        """Serves the first caller that knows `secret`, and has a certificate if we do. Returns the address to dial."""
        host = f"[{host}]" if ":" in host else host
        taken = threading.Lock()

        def exchange(messages: Iterable[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            offered = dict(context.invocation_metadata()).get("secret", "")
            if not (hmac.compare_digest(offered.encode(), secret.encode()) and taken.acquire(blocking=False)):
                context.abort(grpc.StatusCode.PERMISSION_DENIED, "This cloud serves another edge.")
            self._collect(messages)
            yield from self._departures()

        methods = {_METHOD: grpc.stream_stream_rpc_method_handler(exchange)}
        handler = grpc.method_handlers_generic_handler(_SERVICE, methods)
        server = grpc.server(ThreadPoolExecutor(2), handlers=[handler], options=_OPTIONS)
        if credentials:
            identity = credentials.key.encode(), credentials.certificate.encode()
            tls = grpc.ssl_server_credentials([identity], credentials.authority.encode(), require_client_auth=True)
            port = server.add_secure_port(f"{host}:0", tls)
        else:
            port = server.add_insecure_port(f"{host}:0")
        server.start()
        self._release = lambda: server.stop(grace=5).wait()
        return f"{host}:{port}"

    def _departures(self) -> Iterator[bytes]:
        for due, data in iter(self._outgoing.get, None):
            time.sleep(max(0.0, due - time.monotonic()))
            yield data

    def _collect(self, messages: Iterable[bytes]) -> None:
        def collect() -> None:
            try:
                for data in messages:
                    self._incoming.put(data)
            except grpc.RpcError:
                pass  # Whoever still waits for a message reports the end of the stream.
            finally:
                self._incoming.put(None)
                self._ended.set()

        threading.Thread(target=collect, name="link-wire", daemon=True).start()
