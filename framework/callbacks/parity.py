from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from framework.config.settings import Count
from framework.errors import BadState
from framework.reports.tables import counted
from framework.system.terminal import print_warning
from framework.trainer.callback import Callback

if TYPE_CHECKING:
    from framework.trainer.trainer import Trainer

_NOTHING = "nothing to compare: in this layout, no two ranks hold the same weights"


@dataclass
class Parity(Callback):
    """Compares hashes of every shard of a weight that several ranks hold, and fails the run if they differ."""

    every: Count

    priority = 1  # so that nobody evaluates or exports a bad state

    def __post_init__(self) -> None:
        self._steps: set[int] = set()

    def before_training(self, trainer: Trainer) -> None:
        if not trainer.model.has_replicas:
            trainer.results["Parity"] = _NOTHING
            print_warning(f"The parity callback has {_NOTHING}.")

    def after_step(self, trainer: Trainer) -> None:
        if trainer.step % self.every == 0:
            self._check(trainer)

    def after_training(self, trainer: Trainer) -> None:
        self._check(trainer)

    def before_saving(self, trainer: Trainer) -> None:
        self._check(trainer)

    def _check(self, trainer: Trainer) -> None:
        copies = trainer.model.replica_hashes()
        faults = [(name, digests) for name, digests in copies if len(set(digests.values())) > 1]
        if faults:
            name, digests = faults[0]
            ranks_by_digest = defaultdict(list)
            for rank, digest in digests.items():
                ranks_by_digest[digest].append(trainer.placement.grid.label(rank))
            sides = " against ".join(" and ".join(ranks) for ranks in sorted(ranks_by_digest.values(), key=len))
            others = len(dict(faults)) - 1
            more = f" So do {others} more parameters." if others else ""
            raise BadState(f"At step {trainer.step}, {name} differs between ranks that should agree: {sides}.{more}")
        if copies:
            self._steps.add(trainer.step)
            compared = len(dict(copies))
            trainer.metrics["parity/parameters"] = compared
            trainer.results["Parity"] = (
                f"the copies of {compared} of {len(trainer.model.parameter_names)} parameters agreed at "
                f"{counted(len(self._steps), 'step')}, the last being {trainer.step}"
            )
