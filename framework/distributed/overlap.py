"""Decides when buckets are gathered and reduced, so that those collectives overlap with other layers' passes."""

from collections import deque
from collections.abc import Iterator, Sequence

import torch

from framework.distributed.buckets import Bucket
from framework.distributed.collectives import Pending, wait
from framework.model.nn.hooks import PassHooks
from framework.model.ops.gradients import GradientQueue


class Reductions:
    """The reductions that are under way. Each holds a buffer, so a new one may have to wait for the oldest."""

    _MAX_RUNNING = 4

    def __init__(self) -> None:
        self._running: deque[tuple[Iterator[Pending], Pending]] = deque()

    def start(self, reduction: Iterator[Pending]) -> None:
        self._advance(reduction, [])
        self.finish(leave=self._MAX_RUNNING)

    def finish(self, leave: int = 0) -> None:
        while len(self._running) > leave:
            self._advance(*self._running.popleft())

    @torch.no_grad()
    def _advance(self, reduction: Iterator[Pending], pending: Pending) -> None:
        wait(pending)
        if started := next(reduction, None):
            self._running.append((reduction, started))


class Unit(PassHooks):
    """Gathers and reduces the buckets of one layer or embedding around its passes, in one order on all replicas."""

    def __init__(self, buckets: Sequence[Bucket], queue: GradientQueue, reductions: Reductions) -> None:
        self.buckets = buckets
        self._queue = queue
        self._reductions = reductions
        self.trained = [bucket for bucket in buckets if bucket.shard_gradients]
        self.follows_backward = any(group.size() > 1 for bucket in buckets for group in bucket.options.groups)
        self.following: Unit | None = None
        """The unit to prefetch during this one's forward pass."""
        self.preceding: Unit | None = None
        """The unit to prefetch during this one's backward pass."""
        self.passes_left = 0
        """The backward passes after which its gradients are the whole step's."""

    def before_forward(self) -> None:
        self.gather(self.following)

    def after_forward(self) -> None:
        for bucket in self.buckets:
            bucket.release()

    def before_backward(self) -> None:
        self.gather(self.preceding)
        for bucket in self.trained:
            self._queue.submit(bucket.open_gradients)

    def after_backward(self) -> None:
        self.after_forward()
        self._queue.submit(self._after_weight_gradients)  # It runs after the weight gradients, even if deferred.

    def gather(self, upcoming: "Unit | None" = None) -> None:
        for bucket in [*self.buckets, *(upcoming.buckets if upcoming else ())]:
            bucket.prefetch()
        for bucket in self.buckets:
            bucket.gather()

    def finish_step(self) -> None:
        """Reduces the gradients of a unit that makes no backward passes of its own, such as an embedding."""
        if self.passes_left:
            for bucket in self.trained:  # A frozen layer ahead of all that train has yet to get its zeros.
                bucket.open_gradients()
            self.passes_left = 1
            self._after_weight_gradients()

    def _after_weight_gradients(self) -> None:
        self.passes_left -= 1
        for bucket in self.trained:
            if bucket.options.frees_gradients or not self.passes_left:
                self._reductions.start(bucket.reduce(is_last=not self.passes_left))
