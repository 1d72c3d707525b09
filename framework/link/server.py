"""The cloud's end of the transport: a gRPC server for one edge at a time, which also answers `horseshoe doctor`."""

import contextlib
import hmac
import json
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import grpc
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from framework.errors import EdgeRestarted, Outage, PeerGone, Refused
from framework.link import transport
from framework.link.addresses import Access
from framework.link.certificates import named_edges
from framework.link.handshake import PROTOCOL
from framework.link.turns import Turns
from framework.link.wire import LONG_FRAGMENT_BYTES, RECONNECT_S, Wire

_MAX_CALLS = 128
"""Enough for all the streams of a connection, and for those of the last ones that have yet to time out."""


class LinkServer:
    """Serves the first edge that joins. Others wait in `turns` or, without that, are rejected. None disturbs it."""

    def __init__(
        self, wire: Wire, access: Access, versions: Mapping[str, str] | None = None, turns: Turns | None = None
    ) -> None:
        """`versions` are those of this site's software, for `horseshoe doctor`."""
        self._wire = wire
        self._access = access
        self._versions = versions or {}
        self._turns = turns
        self._admitting = threading.Lock()
        self._edge: Mapping[str, str] = {}
        """The metadata with which the edge last opened a connection."""
        self._connection = 0
        self.has_told = threading.Event()
        """Set once a returning edge has been told that its job is over."""
        methods = {
            transport.EXCHANGE: grpc.stream_stream_rpc_method_handler(self._exchange),
            transport.DESCRIBE: grpc.unary_unary_rpc_method_handler(self._describe),
            transport.UPLOAD: grpc.stream_stream_rpc_method_handler(self._upload),
            transport.DOWNLOAD: grpc.unary_stream_rpc_method_handler(self._download),
        }
        handlers = [grpc.method_handlers_generic_handler(transport.SERVICE, methods)]
        options = transport.options(wire.timeout_s)
        server = grpc.server(ThreadPoolExecutor(_MAX_CALLS), handlers, None, options, _MAX_CALLS)
        try:
            if access.credentials:
                tls = grpc.dynamic_ssl_server_credentials(self._tls(), self._tls, require_client_authentication=True)
                port = server.add_secure_port(access.address, tls)
            else:
                port = server.add_insecure_port(access.address)
        except RuntimeError:
            raise Refused(f"link.address={access.address} is in use, or is not this machine's.") from None
        server.start()
        wire.release = lambda: server.stop(grace=2).wait()
        self.address = f"{access.address.rpartition(':')[0]}:{port}"

    @property
    def edge_name(self) -> str:
        """That of the edge that it serves, if it is an added one."""
        return self._edge.get("name", "")

    def watch(self) -> None:
        """Returns once the job is over. It ends it if the edge is revoked, or stays silent while another waits."""
        wire = self._wire
        carried = -1
        since = time.monotonic()
        while not wire.is_over:
            if wire.carried_bytes != carried:
                carried = wire.carried_bytes
                since = time.monotonic()
            if self.edge_name and self.edge_name not in self._named_edges().values():
                wire.fail(PeerGone(f"The certificate of the edge {self.edge_name} has been revoked."))
            elif self._turns and not self._turns.is_empty and time.monotonic() - since > wire.timeout_s:
                wire.fail(Outage(f"The edge has lost its turn, after trainer.timeout_s={wire.timeout_s:g} of silence."))
            time.sleep(0.5)

    def _named_edges(self) -> dict[x509.Certificate, str]:
        return named_edges(self._access.folder) if self._access.folder else {}

    def _tls(self) -> grpc.ServerCertificateConfiguration:
        """gRPC asks at each connection, so an edge can be added while the cloud runs."""
        own = self._access.credentials
        assert own is not None
        trusted = [own.authority.encode(), *(each.public_bytes(Encoding.PEM) for each in self._named_edges())]
        return grpc.ssl_server_certificate_configuration(
            [(own.key.encode(), own.certificate.encode())], b"\n".join(trusted)
        )

    def _exchange(self, messages: Iterable[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        with self._admitting:
            connection = self._admit(context)

        def collect() -> None:
            with contextlib.suppress(grpc.RpcError):  # The edge reconnects, or the wire times out.
                for message in messages:
                    self._wire.arrive(connection, message)
            self._wire.disconnect(connection)

        threading.Thread(target=collect, name="link-listener", daemon=True).start()
        yield from self._wire.outgoing(connection)

    def _describe(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        self._authenticate(context)
        return json.dumps({"protocol": PROTOCOL, "versions": self._versions, "busy": self._wire.has_been_up}).encode()

    def _upload(self, messages: Iterable[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        """Answers each message with its size."""
        self._authenticate(context)
        return (str(len(message)).encode() for message in messages)

    def _download(self, request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        self._authenticate(context)
        return transport.padding()

    def _authenticate(self, context: grpc.ServicerContext) -> dict[str, str]:
        """Rejects every caller but the edges. Returns the call's metadata, and the `name` of its certificate."""
        access = self._access
        offered = dict(context.invocation_metadata()) | {"name": ""}
        if access.credentials:
            certificate = x509.load_pem_x509_certificate(context.auth_context()["x509_pem_cert"][0])
            offered["name"] = self._named_edges().get(certificate, "")
            if not offered["name"] and access.expected_name("edge").encode() not in (context.peer_identities() or ()):
                reason = "its certificate is revoked, or lacks the cloud's link.peer_name."
                context.abort(grpc.StatusCode.PERMISSION_DENIED, reason)
        if not (offered.get("session") and _same(offered.get("secret", ""), access.secret)):
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "its secret is wrong.")
        return offered

    def _admit(self, context: grpc.ServicerContext) -> int:
        """Accepts or rejects a stream, and returns the number of the connection that it belongs to."""
        wire = self._wire
        offered = self._authenticate(context)
        purpose = offered.get("purpose")
        if purpose == "widen":
            if not (self._matches(offered, "session") and self._matches(offered, "attempt")):
                context.abort(grpc.StatusCode.UNAVAILABLE, "That connection is over.")
            return self._connection
        place = 0
        if self._turns and purpose == "join" and offered.get("run") and not self._matches(offered, "session"):
            place = self._turns.place(offered["name"])
        is_first = place == 1 or self._turns is None or self._turns.is_empty
        if purpose == "join" and is_first and not wire.has_been_up and not wire.is_over:
            self._edge = offered
        is_ours = self._matches(offered, "session")
        if purpose == "join" and not is_ours and not wire.is_closing and self._replaces_edge(offered):
            wire.fail(EdgeRestarted("The edge has been restarted, so its last job is over."))
        if purpose == "abandon" and is_ours:
            wire.fail(PeerGone("The edge has ended this job. Its output says why."))
        if purpose != "join" and (wire.is_over or not is_ours):
            self.has_told.set()
            context.abort(grpc.StatusCode.ABORTED, "That job is over.")
        if place and not (is_ours or wire.is_over or wire.is_closing):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(place))
        if wire.is_over or (not is_ours and (wire.is_closing or not wire.is_up)):
            context.abort(grpc.StatusCode.UNAVAILABLE, "It is still closing the previous job.")
        if not is_ours:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "it serves another edge.")
        if offered.get("line") == "short":
            wire.fragment_bytes = LONG_FRAGMENT_BYTES
        self._edge = offered
        self._connection = wire.connect()
        return self._connection

    def _replaces_edge(self, offered: Mapping[str, str]) -> bool:
        """Whether a new edge proves that the present one is dead, so that it need not wait for the timeout.

        A run has one edge at a time. And if one edge of a machine can connect, a live one there would have too.
        """
        return self._matches(offered, "run") or (self._matches(offered, "host") and self._wire.down_s > RECONNECT_S)

    def _matches(self, offered: Mapping[str, str], key: str) -> bool:
        """Whether a caller has the same certificate as the present edge, and the same value for `key`."""
        return (
            offered["name"] == self.edge_name
            and bool(offered.get(key))
            and _same(offered[key], self._edge.get(key, ""))
        )


def _same(offered: str, expected: str) -> bool:
    return hmac.compare_digest(offered.encode(), expected.encode())
