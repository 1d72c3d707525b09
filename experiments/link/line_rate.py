"""Measures how fast the link carries tensors one way with TLS, beside a plain TLS socket and gloo."""

import argparse
import contextlib
import multiprocessing
import os
import socket
import ssl
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from experiments.harness import markdown
from experiments.link import delay
from framework.config.composition import compose, read_settings, resolve
from framework.launch.rank.fork_server import start_fork_server
from framework.link import certificates
from framework.link.addresses import read_access
from framework.link.client import LinkClient
from framework.link.frames import Frame
from framework.link.gateway import Gateway
from framework.link.server import LinkServer
from framework.link.wire import Wire

TENSOR_BYTES = 2048 * 4096 * 2
"""A microbatch of 2,048 tokens of an 8B model, in bf16."""
SITES, PORT, LANE = ("edge", "cloud"), 27443, (0, 1)
Transfer = Callable[[torch.Tensor, int], None]
"""Sends or receives a tensor so many times. The sender returns once the receiver has them all."""


@dataclass(frozen=True)
class End:
    side: int
    host: str
    folder: Path


def tls_socket(end: End, port: int) -> Transfer:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if end.side else ssl.PROTOCOL_TLS_CLIENT)
    own = end.folder / SITES[end.side]
    context.load_cert_chain(own / "certificate.pem", own / "key.pem")
    context.load_verify_locations(own / "authority.pem")
    listener = socket.create_server((end.host, port)) if end.side else None
    dist.barrier()
    plain = listener.accept()[0] if listener else socket.create_connection((end.host, port))
    name = None if end.side else certificates.CLOUD_NAME
    secured = context.wrap_socket(plain, server_side=bool(end.side), server_hostname=name)

    def transfer(tensor: torch.Tensor, count: int) -> None:
        for _ in range(count):
            rest = tensor.numpy().data
            while rest:
                rest = rest[secured.recv_into(rest) if end.side else secured.send(rest) :]
        secured.send(b".") if end.side else secured.recv(1)

    return transfer


def gloo(end: End, port: int) -> Transfer:
    def transfer(tensor: torch.Tensor, count: int) -> None:
        for work in [(dist.irecv if end.side else dist.isend)(tensor, 1 - end.side) for _ in range(count)]:
            work.wait()
        (dist.send if end.side else dist.recv)(tensor[:1], 1 - end.side)

    return transfer


def link(streams: int | str) -> Callable[[End, int], Transfer]:
    def connect(end: End, port: int) -> Transfer:
        site, defaults = SITES[end.side], read_settings(resolve(compose())).link
        settings = replace(
            defaults, site=site, address=f"{end.host}:{port}", certs=str(end.folder / site), streams=streams
        )
        wire, access = Wire(settings, timeout_s=60, frame_bytes=1 << 28), replace(read_access(settings), proxy=None)
        LinkServer(wire, access) if end.side else LinkClient(wire, access, "benchmark")
        gateway = Gateway(wire, [LANE], SITES[1 - end.side])

        def transfer(tensor: torch.Tensor, count: int) -> None:
            for _ in range(count):
                gateway.receive(LANE) if end.side else gateway.send(Frame("hidden", {}, {"values": tensor}), LANE)
            gateway.send(Frame("done")) if end.side else gateway.receive()

        return transfer

    return connect


CASES = {"TLS socket": tls_socket, "gloo, no TLS": gloo, "link": link("auto"), "link, `streams=8`": link(8)}


def run_end(end: End, namespace: str | None, count: int, rounds: int, results: Any) -> None:
    if namespace:
        delay.enter(namespace)
    os.environ["GLOO_SOCKET_IFNAME"] = delay.INTERFACE if namespace else "lo"
    dist.init_process_group("gloo", store=dist.FileStore(str(end.folder / "store"), 2), rank=end.side, world_size=2)
    tensor, rates = torch.randint(256, (TENSOR_BYTES,), dtype=torch.uint8), {case: [] for case in CASES}
    transfers = {case: connect(end, PORT + number) for number, (case, connect) in enumerate(CASES.items())}
    for _ in range(rounds):
        for case, transfer in transfers.items():
            transfer(tensor, max(1, count // 4))  # An idle TCP connection starts slowly again.
            started = time.perf_counter()
            transfer(tensor, count)
            rates[case].append(count * TENSOR_BYTES / (time.perf_counter() - started))
    if end.side == 0:
        results.send(rates)
    dist.barrier()
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay-ms", type=float, default=0, help="one way, for each packet; it needs root")
    parser.add_argument("--tensors", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=7)
    options, context = parser.parse_args(), multiprocessing.get_context("forkserver")
    start_fork_server()
    cable = delay.delayed_cable(options.delay_ms / 1e3) if options.delay_ms else contextlib.nullcontext([None, None])
    with tempfile.TemporaryDirectory() as scratch, cable as namespaces:
        for site, credentials in zip(SITES, certificates.issue(days=30), strict=True):
            certificates.write_credentials(Path(scratch, site), credentials)
        host, (ours, theirs) = delay.ADDRESSES[1] if options.delay_ms else "127.0.0.1", context.Pipe(duplex=False)
        sizes = options.tensors, options.rounds, theirs
        ends = [
            context.Process(target=run_end, args=(End(n, host, Path(scratch)), namespaces[n], *sizes)) for n in (0, 1)
        ]
        for end in ends:
            end.start()
        theirs.close()
        rates = ours.recv()
        for end in ends:
            end.join()
    rows = []
    for case, own in rates.items():
        ratios = [rate / base for rate, base in zip(own, rates["TLS socket"], strict=True)]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([case, f"{statistics.median(own) / 1e6:.0f}", spread])
    print(markdown(["", "MB/s", "of the socket's (range)"], rows))


if __name__ == "__main__":
    main()
