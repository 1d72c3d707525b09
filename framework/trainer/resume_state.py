"""Where a run starts: at step 0, or where a checkpoint left off."""

from dataclasses import dataclass
from typing import Any

from framework.checkpoints import files
from framework.checkpoints.changes import changes, same_policy
from framework.checkpoints.metadata import CheckpointMetadata
from framework.system.terminal import console, print_problem, printable, short_path
from framework.trainer.job import Job


@dataclass(frozen=True)
class ResumeState:
    state: dict[str, Any] | None
    """The trainer's, from the checkpoint."""
    unseen: bool
    """Whether the callbacks have yet to see that step."""
    forks: bool
    """Whether this is a new run to a tracker, although it has another's past."""
    published: int
    """The last step that trackers have had before, or -1."""


def resume_from(record: CheckpointMetadata | None, job: Job) -> ResumeState:
    """Says what has changed, and leaves the run folder with the metrics that lead up to the checkpoint."""
    state, inherited = None, record is not None and record.content["run_id"] != job.identity.id
    if record:
        notes = changes(record.content, job.terms)
        lines = "".join(f"\n       applied: {note}" for note in notes)
        console().print(printable(f"Resume after step {record.step}, from {short_path(record.folder.parent)}{lines}"))
        state = dict(record.content["state"])
        if notes or not job.total_steps:  # What has stopped the run may have been mended.
            state["stop_reason"] = None
        if not same_policy(record.content["config"], job.config):
            state["clip"] = {}

    past, forks = (inherited and job.resume.origin) or job.folder, inherited and job.resume.forks
    step, reached = record.step if record else 0, job.folder.furthest_step()
    is_emergency = record is not None and files.is_emergency(record.name)
    if reached > step and not is_emergency:
        back = f"the checkpoint of step {step}" if record else "the start, for want of a checkpoint"
        print_problem(f"No whole state of step {reached} has survived, so the run falls back to {back}.", "Warning")
    published = max(job.folder.furthest_step(ever=True), -1 if forks else past.furthest_step(ever=True))
    job.folder.rewind(step, past)
    return ResumeState(state, is_emergency, forks, published)
