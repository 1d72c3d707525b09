"""The errors that reach a user as a few lines of text, without a traceback."""

from pathlib import Path
from typing import Any


class HorseshoeError(Exception):
    """The base of the errors that are shown as their message alone."""


class UserError(HorseshoeError):
    """A mistake in the settings or the input. The message names the key or file, the value and a way out."""


class LinkError(HorseshoeError):
    """The link failed: the other site disconnected, timed out, or sent something invalid."""


class Outage(LinkError):
    """The link has been down for longer than `trainer.timeout_s`."""


class LinkTimeout(LinkError):
    """The link is up, but the other site has sent nothing for `trainer.timeout_s`."""


class PeerGone(LinkError):
    """The other site has ended the job."""


class EdgeRestarted(PeerGone):
    """The edge has died without notice, and has dialed again for a new job."""


class Refused(LinkError, UserError):
    """The sites cannot connect, or their settings are incompatible."""


class Dismissed(HorseshoeError):
    """The edge has told a waiting cloud that its sweep has no more jobs."""


class Interrupted(HorseshoeError):
    """A site was asked to stop while it waited for the other to connect."""


class Reshaped(HorseshoeError):
    """The sites of an elastic run have different numbers of replicas, so the edge must restart with the cloud's."""

    def __init__(self, replicas: int) -> None:
        super().__init__(f"The other site has {replicas} replicas.")
        self.replicas = replicas


class Reconfigured(HorseshoeError):
    """The cloud must restart with the settings that the edge has chosen. They are its message, as JSON."""


class BadState(HorseshoeError):
    """The weights are corrupt, so they must not be saved or exported."""


class RunFailed(HorseshoeError):
    """A rank died or raised. The message names the rank and the cause."""

    def __init__(self, message: str, rank_traceback: str = "") -> None:
        super().__init__(message)
        if rank_traceback:
            self.add_note(rank_traceback)


class StorageError(RunFailed):
    """A disk has refused what the run must write. No rank is at fault."""


class Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds a process just as Ctrl-C does."""

    def __str__(self) -> str:
        return "Ended by SIGTERM."


class Stopped(KeyboardInterrupt):
    """The run has saved and stopped, or finished, after a signal or a link outage. No further job is to start."""

    def __init__(self, reason: str, summary: dict[str, Any]) -> None:
        super().__init__(reason)
        self.summary = summary
        self.folder = Path()  # The command line sets these two, to say how to resume.
        self.in_sweep = False
