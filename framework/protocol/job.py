"""What the launcher works out before any rank starts, and hands to the ranks."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

from framework.checkpoints.directory import CheckpointDirectory
from framework.config.settings import RankSettings
from framework.layout.placement import Placement
from framework.model.hf.source import ModelSource, WeightFiles

ELSEWHERE = "elsewhere"
"""The device of a rank that another command starts."""


class Interruption(enum.StrEnum):
    """Why a run saves and ends after its current step."""

    SIGINT = "SIGINT"
    SIGTERM = "SIGTERM"
    SIGHUP = "SIGHUP"
    SIGUSR1 = "SIGUSR1"
    SIGUSR2 = "SIGUSR2"
    REGROW = "regrow"
    """An elastic run restarts with the replicas that it had lost."""
    CLOUD = "cloud"
    """The cloud has had a signal."""
    CLIENT = "client"
    """The user's own loop has raised."""
    TORCHRUN = "torchrun"
    """The agent has died, as it does of a signal that it was not told to handle."""

    @property
    def reason(self) -> str:
        """The sentence for the screen and for summary.json."""
        sentences = {
            self.REGROW: "The run takes its lost replicas back.",
            self.CLOUD: "The cloud has been asked to stop.",
            self.CLIENT: "The loop has ended with an exception.",
            self.TORCHRUN: "torchrun has ended.",
        }
        return sentences.get(self, f"{self} was received.")  # Job scripts look for a reason that starts with the name.


InterruptionCheck = Callable[[], Interruption | None]
"""Tells whether the launcher has asked for a stop."""


@dataclass(frozen=True)
class DeviceAssignment:
    """Where one rank computes."""

    device: str
    threads: int


@dataclass(frozen=True)
class RankJob:
    """What every rank is told at its start. It holds no data, and none of the data's settings."""

    settings: RankSettings
    source: ModelSource
    weight_files: WeightFiles | None
    placement: Placement
    assignments: tuple[DeviceAssignment, ...]
    checkpoints: dict[str, CheckpointDirectory]
    """By site."""
    weights_fingerprint: str = ""
    noise_key: str = ""
    """Seeds the link's noise. Only the edge has it."""
    session: str = ""
    """An id by which the cloud recognises its edge when the link reconnects."""
    run_id: str = ""
    """By this it recognises an edge that has been restarted."""
    more_jobs: bool = False
    """Whether the edge is in a sweep."""
    edge_choices: str = ""
    """On a separately started cloud, the `EdgeChoices` that it was last given, as JSON. It may have refused some."""
    has_client: bool = False
    """Whether a `TrainingClient` drives the leader."""

    @property
    def sites_are_separate(self) -> bool:
        """Whether the other site is launched separately."""
        return self.settings.link.site != "both"

    @property
    def patience_s(self) -> float:
        """How long a rank waits for a peer, which may wait for the link, first to come back and then to answer."""
        return self.settings.trainer.timeout_s * (3 if self.sites_are_separate else 1)

    @property
    def started(self) -> range:
        """The ranks that this launch starts: those of one site, or of both."""
        return self.placement.grid.started(self.settings.link.site)

    @property
    def saves_on_failure(self) -> bool:
        """Whether the survivors of a failure write out their state."""
        return self.sites_are_separate or self.snapshots

    @property
    def snapshots(self) -> bool:
        """Whether the ranks keep their last two steps.

        In an elastic run, that is of use if the survivors of a replica hold a whole copy. And when the link fails,
        the cloud may lack the last update, so the small edge keeps the step before as well.
        """
        has_copies = self.settings.parallelism.elastic and self.placement.grid.blocks[-1].copies > 1
        return has_copies or self.settings.link.site == "edge"
