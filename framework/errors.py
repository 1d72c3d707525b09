"""The errors that reach a user as a few lines of text, without a traceback."""


class HorseshoeError(Exception):
    """An error whose message says all there is to say."""


class UserError(HorseshoeError):
    """A mistake in the settings or the input. The message names the key or file, the value and a way out."""


class LinkError(HorseshoeError):
    """The other site went away, fell silent, or sent something that it should not have."""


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
