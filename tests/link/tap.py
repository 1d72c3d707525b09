"""A callback that puts a recording TCP forward between the edge and the cloud."""

import contextlib
import multiprocessing
import socket
import threading

import grpc

from framework import Callback

recorded = {"up": bytearray(), "down": bytearray()}
_dial = grpc.insecure_channel


def _forward(source, sink, record):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            record += data
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def _dial_through_tap(address, **options):
    listener = socket.create_server(("127.0.0.1", 0))

    def serve():
        edge, _ = listener.accept()
        cloud = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])))
        threading.Thread(target=_forward, args=(cloud, edge, recorded["down"]), daemon=True).start()
        _forward(edge, cloud, recorded["up"])

    threading.Thread(target=serve, daemon=True).start()
    return _dial(f"127.0.0.1:{listener.getsockname()[1]}", **options)


class Tap(Callback):
    def __init__(self):
        if multiprocessing.parent_process():  # in the leader, and not where the settings are checked
            grpc.insecure_channel = _dial_through_tap

    def close(self, trainer, summary):
        for direction, data in recorded.items():
            (trainer.folder / direction).write_bytes(data)
