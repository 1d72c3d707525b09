"""The launchers of one job. There is one for all ranks or, under torchrun, one for each."""

import contextlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framework.errors import HorseshoeError, RunFailed, UserError

if TYPE_CHECKING:
    from framework.worker.rank import Rendezvous


class LauncherGroup:
    """Of one launcher. All launchers of a larger crew must call its methods in the same order, but for the notices."""

    rank = 0
    world_size: int | None = None
    """The ranks that there are launchers for. One launcher alone starts as many as the run needs."""
    prints_errors = True
    """Whether this launcher prints errors. One on each machine does."""

    def __init__(self) -> None:
        self._notices: defaultdict[str, list[Any]] = defaultdict(list)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def ours(self, ranks: range) -> range:
        """The ranks that this launcher starts."""
        return ranks

    def share(self, value: Any) -> list[Any]:
        """Every launcher's `value`, which is plain JSON."""
        return [value]

    def post(self, topic: str, notice: Any) -> None:
        """Tells the launchers of the current `meeting`, without waiting for them."""
        self._notices[topic].append(notice)

    def notices(self, topic: str) -> list[Any]:
        return list(self._notices[topic])

    @contextlib.contextmanager
    def rendezvous(self, timeout_s: float) -> Iterator["Rendezvous"]:
        """For one set of ranks."""
        from framework.launch.rendezvous import LocalRendezvous

        self._notices.clear()
        with tempfile.TemporaryDirectory(prefix="horseshoe-") as folder:
            yield LocalRendezvous(Path(folder), timeout_s)

    def silent_neighbor(self, limit_s: float) -> int | None:
        """The next launcher's rank, if it has given no sign of life for so long."""
        return None

    def leave(self) -> None:
        """Call once this launcher has printed its last word."""

    @contextlib.contextmanager
    def together(self, instead: str | None = None) -> Iterator[None]:
        """If the block fails for one launcher, it fails for all. The others are told why, or `instead`."""
        try:
            yield
        except Exception as error:
            message = instead or (str(error) if isinstance(error, HorseshoeError) else repr(error))
            self.share([isinstance(error, UserError), message])
            raise
        for rank, failure in enumerate(self.share(None)):
            if failure:
                raise (UserError if failure[0] else RunFailed)(f"At rank {rank}: {failure[1]}")

    def agree(self, terms: Mapping[str, Any]) -> None:
        leaders, *others = self.share({key: repr(value) for key, value in terms.items()})
        for rank, theirs in enumerate(others, start=1):
            if different := [key for key in leaders | theirs if leaders.get(key) != theirs.get(key)]:
                details = (
                    f"{key} is {leaders.get(key, 'unset')} at rank 0 and {theirs.get(key, 'unset')} at rank {rank}"
                    for key in different[:5]
                )
                raise UserError(f"The ranks disagree: {'; '.join(details)}. Give every machine the same command.")


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ
