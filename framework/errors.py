"""The errors that reach a user as a few lines of text, without a traceback."""

from pathlib import Path
from typing import Any


class HorseshoeError(Exception):
    """An error whose message says all there is to say."""


class UserError(HorseshoeError):
    """A mistake in the settings or the input. The message names the key or file, the value and a way out."""


class LinkError(HorseshoeError):
    """The other site went away, fell silent, or sent something that it should not have."""


class Outage(LinkError):
    """The link has been down for too long."""


class LinkTimeout(LinkError):
    """The link is up, but the other site has sent nothing for `trainer.timeout_s`."""


class PeerGone(LinkError):
    """The other site has ended the job."""


class Refused(LinkError, UserError):
    """The sites cannot come together as they are set up."""


class Dismissed(HorseshoeError):
    """A cloud that waits for the next job has been told that there is none."""


class Interrupted(HorseshoeError):
    """A site was asked to stop while it waited for the other."""


class Reshaped(HorseshoeError):
    """An elastic cloud has another number of replicas than the edge was started for."""

    def __init__(self, replicas: object) -> None:
        super().__init__(f"The other site has {replicas!s:.20} replicas.")
        self.replicas = int(str(replicas)) if str(replicas).isdecimal() else 0  # It came over the link, unchecked.


class BadState(HorseshoeError):
    """The weights cannot be trusted, so nothing is to be saved or made of them."""


class RunFailed(HorseshoeError):
    """A rank died or raised. The message names the rank and the cause."""

    def __init__(self, message: str, rank_traceback: str = "") -> None:
        super().__init__(message)
        if rank_traceback:
            self.add_note(rank_traceback)


class Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds a process just as Ctrl-C does."""

    def __str__(self) -> str:
        return "Ended by SIGTERM."


class Stopped(KeyboardInterrupt):
    """A signal came or the link failed, and the run has saved and stopped, or finished. No other is to start."""

    def __init__(self, reason: str, summary: dict[str, Any]) -> None:
        super().__init__(reason)
        self.summary = summary
        self.folder, self.in_sweep = Path(), False  # The command line sets these, to say how to resume.
