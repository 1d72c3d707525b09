"""The exit codes of Horseshoe's commands."""

from collections.abc import Iterable

FINISHED, FAILED, MISTAKE, STOPPED = range(4)


def of_status(status: str) -> int:
    """Maps a run's status to its exit code. A run that never ended counts as failed."""
    return {"finished": FINISHED, "stopped": STOPPED}.get(status, FAILED)


def of_signal(number: int) -> int:
    return 128 + number


def worst(codes: Iterable[int]) -> int:
    """Combines the exit codes of several jobs: a failure outranks a user's mistake, which outranks a stop."""
    return min(set(codes) - {FINISHED}, default=FINISHED)
