"""Communication between the launchers of one job: one for all ranks or, under torchrun, one per rank."""

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framework.errors import HorseshoeError, RunFailed, UserError

if TYPE_CHECKING:
    from framework.worker.rank import Rendezvous


class StoreLost(RunFailed):
    """The store through which the launchers talk is gone."""


class LauncherGroup:
    """A group of one launcher. In a larger one, all call the same methods in the same order, except for notices."""

    rank = 0
    world_size: int | None = None
    """The number of torchrun workers, or `None` for a single launcher, which starts all the ranks."""
    prints_errors = True
    """Whether this launcher prints errors. One on each machine does."""

    def __init__(self) -> None:
        self._notices: defaultdict[str, list[Any]] = defaultdict(list)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def ours(self, ranks: range) -> range:
        """Returns the ranks that this launcher starts."""
        return ranks

    def all_gather(self, value: Any) -> list[Any]:
        """Returns every launcher's `value`, which is plain JSON."""
        return [value]

    def post(self, topic: str, notice: Any) -> None:
        """Publishes a notice to the launchers of the current rendezvous, without waiting for them."""
        self._notices[topic].append(notice)

    def notices(self, topic: str) -> list[Any]:
        return list(self._notices[topic])

    @contextlib.contextmanager
    def rendezvous(self, timeout_s: float) -> Iterator["Rendezvous"]:
        """Opens the rendezvous for one set of ranks, with no notices posted yet."""
        from framework.launch.cluster.rendezvous import LocalRendezvous

        self._notices.clear()
        with tempfile.TemporaryDirectory(prefix="horseshoe-") as folder:
            yield LocalRendezvous(Path(folder), timeout_s)

    def silent_neighbor(self, limit_s: float) -> int | None:
        """Returns the next launcher's rank, if it has sent no heartbeat for `limit_s`."""
        return None

    @property
    def is_orphaned(self) -> bool:
        """Whether the torchrun agent that started this launcher has died."""
        return False

    def leave(self) -> None:
        """Leaves the group. Call it once this launcher has printed all of its output."""

    @contextlib.contextmanager
    def together(self, instead: str | None = None) -> Iterator[None]:
        """Raises on all launchers if the block raises on one. The others get its message, or `instead`."""
        try:
            yield
        except Exception as error:
            message = instead or (str(error) if isinstance(error, HorseshoeError) else repr(error))
            self.all_gather([isinstance(error, UserError), message])
            raise
        for rank, failure in enumerate(self.all_gather(None)):
            if failure:
                raise (UserError if failure[0] else RunFailed)(f"At rank {rank}: {failure[1]}")

    def check_equal(self, values: Mapping[str, Any]) -> None:
        """Raises a `UserError` on all launchers unless they were all given the same `values`."""
        leaders, *others = self.all_gather({key: repr(value) for key, value in values.items()})
        for rank, theirs in enumerate(others, start=1):
            if different := [key for key in leaders | theirs if leaders.get(key) != theirs.get(key)]:
                details = (
                    f"{key} is {leaders.get(key, 'unset')} at rank 0 and {theirs.get(key, 'unset')} at rank {rank}"
                    for key in different[:5]
                )
                raise UserError(f"The ranks disagree: {'; '.join(details)}. Give every machine the same command.")
