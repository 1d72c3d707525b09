"""What a command tells the shell."""

from collections.abc import Iterable

FINISHED, FAILED, MISTAKE, STOPPED = range(4)


def of_status(status: str) -> int:
    """A run that never came to an end counts as failed."""
    return {"finished": FINISHED, "stopped": STOPPED}.get(status, FAILED)


def of_signal(number: int) -> int:
    return 128 + number


def worst(codes: Iterable[int]) -> int:
    """Of several jobs: a failure before a mistake, and that before a stop."""
    return min(set(codes) - {FINISHED}, default=FINISHED)
