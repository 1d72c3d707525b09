"""Lets a rank use a link that ends at another rank of its site, so that one port serves them all."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch.distributed import ProcessGroup

from framework.errors import EdgeRestarted, LinkError, LinkTimeout, Outage, PeerGone
from framework.link.frames import Frame, receive_frame, send_frame
from framework.link.gateway import Gateway, Lane

T = TypeVar("T")

_END = Frame("end")
_ERRORS = EdgeRestarted, Outage, PeerGone, LinkTimeout, LinkError
"""The error types that keep their identity through a relay, which sends an index into this."""


class Relay:
    """Forwards frames between the gateway and one other rank of its site, on two threads of the gateway's rank.

    `inward` and `outward` are gloo groups of the two ranks, in which the gateway's is rank 0.
    """

    def __init__(self, gateway: Gateway, lane: Lane, inward: ProcessGroup, outward: ProcessGroup) -> None:
        """`lane` leads from the other site to the rank that is served."""

        # gloo raises RuntimeError when its peer is gone. The ranks that compute notice that, and report it.
        def inbound() -> None:
            with contextlib.suppress(RuntimeError):
                try:
                    while True:
                        send_frame(gateway.receive(lane, no_timeout=True), inward, peer=1)
                except LinkError as error:
                    index = [isinstance(error, kind) for kind in _ERRORS].index(True)
                    send_frame(Frame(_END.kind, {"error": index, "message": str(error)}), inward, peer=1)

        def outbound() -> None:
            with contextlib.suppress(RuntimeError):
                while (frame := receive_frame(outward, peer=1)) != _END:
                    gateway.send(frame, (lane[1], lane[0]))

        self._threads = [threading.Thread(target=job, name="link-relay", daemon=True) for job in (inbound, outbound)]
        for thread in self._threads:
            thread.start()

    def join(self) -> None:
        """Returns once the link has closed, and the rank that is served has too."""
        for thread in self._threads:
            thread.join()


@dataclass(eq=False)
class RelayedGateway:
    """Stands in for the gateway at a rank that a `Relay` serves."""

    inward: ProcessGroup
    outward: ProcessGroup
    timeout_s: float

    def send(self, frame: Frame, lane: Lane) -> None:
        send_frame(frame, self.outward, peer=0)

    def receive(self, lane: Lane, *, no_timeout: bool = True) -> Frame:
        frame = receive_frame(self.inward, peer=0)
        if frame.kind == _END.kind:
            raise _ERRORS[frame.fields["error"]](frame.fields["message"])
        return frame

    def wait_for(self, inbox: "queue.SimpleQueue[T]", check: Callable[[], None]) -> T:
        deadline = time.monotonic() + self.timeout_s
        while time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                return inbox.get(timeout=0.2)
            check()
        raise LinkTimeout(
            f"Nothing came over the link for {self.timeout_s:g} s. Raise trainer.timeout_s if it is slow."
        )

    def close(self) -> None:
        send_frame(_END, self.outward, peer=0)
        receive_frame(self.inward, peer=0)
