"""Where a run starts: at step 0, or where a checkpoint left off."""

from dataclasses import dataclass
from typing import Any

from framework.checkpoints.resume import Record, changes, same_policy
from framework.terminal import console, printable, short_path
from framework.trainer.job import Job


@dataclass(frozen=True)
class Start:
    state: dict[str, Any] | None
    """The trainer's, from the checkpoint."""
    forks: bool
    """Whether this is a new run to a tracker, although it has another's past."""
    published: int
    """The last step that trackers have had before, or -1."""


def start_from(record: Record | None, job: Job) -> Start:
    """Says what has changed, and leaves the run folder with the metrics that lead up to the checkpoint."""
    state, inherited = None, record is not None and record.content["run_id"] != job.identity.id
    if record:
        notes = "".join(f"\n       applied: {note}" for note in changes(record.content, job.terms))
        console().print(printable(f"Resume after step {record.step}, from {short_path(record.folder.parent)}{notes}"))
        state = record.content["state"] | ({} if same_policy(record.content["config"], job.config) else {"clip": {}})

    past, forks = (inherited and job.resume.origin) or job.folder, inherited and job.resume.forks
    rows = [*job.folder.metrics(), *(() if forks else past.metrics())]
    job.folder.rewind(record.step if record else 0, past)
    return Start(state, forks, max((row["step"] for row in rows), default=-1))
