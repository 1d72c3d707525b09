"""Where a run starts: at step 0, or where a checkpoint left off."""

from dataclasses import dataclass
from typing import Any

from framework.checkpoints import files
from framework.checkpoints.changes import changes, same_policy, same_validation
from framework.checkpoints.metadata import CheckpointMetadata
from framework.runs.tensor_log import TensorLog
from framework.system.terminal import console, print_warning, printable, short_path
from framework.trainer.job import Job


@dataclass(frozen=True)
class ResumeState:
    """Describes the checkpoint that the ranks started from, if any."""

    step: int | None
    """The checkpoint's step, or `None` at a fresh start."""
    is_emergency: bool
    """Whether that is an emergency checkpoint, whose step the callbacks have yet to see."""
    is_fork: bool
    """Whether a tracker should take this for a new run, although it has another's past."""
    last_logged_step: int
    """The last step that trackers have had before, or -1."""
    has_other_validation: bool
    """Whether the validation samples have changed since the checkpoint, so that its metrics compare with no later."""


def resume_from(checkpoint: CheckpointMetadata | None, job: Job) -> tuple[ResumeState, dict[str, Any] | None]:
    """Prints what has changed, rewinds the run folder's metrics, and also returns the trainer's saved state."""
    state, inherited = None, checkpoint is not None and checkpoint.content["run_id"] != job.identity.id
    if checkpoint:
        notes = changes(checkpoint.content, job.terms)
        lines = "".join(f"\n       applied: {note}" for note in notes)
        action = "Weights of" if job.settings.trainer.skip_train else "Resume after"
        console().print(
            printable(f"{action} step {checkpoint.step}, from {short_path(checkpoint.folder.parent)}{lines}")
        )
        state = dict(checkpoint.content["state"])
        if notes or not job.total_steps:  # What has stopped the run may have been mended.
            state["stop_reason"] = None
        if not same_policy(checkpoint.content["config"], job.stored_config):
            state["clip"] = {}

    past, forks = (inherited and job.resume.origin) or job.folder, inherited and job.resume.forks
    step, reached = checkpoint.step if checkpoint else 0, job.folder.furthest_step()
    is_emergency = checkpoint is not None and files.is_emergency(checkpoint.name)
    if reached > step and not is_emergency:
        back = f"the checkpoint of step {step}" if checkpoint else "the start, for want of a checkpoint"
        print_warning(f"No whole state of step {reached} has survived, so the run falls back to {back}.")
    published = max(job.folder.furthest_step(ever=True), -1 if forks else past.furthest_step(ever=True))
    job.folder.rewind(step, past)
    TensorLog(job.folder.path).rewind(step, TensorLog(past.path))
    has_other = checkpoint is not None and not same_validation(checkpoint.content, job.terms)
    return ResumeState(checkpoint.step if checkpoint else None, is_emergency, forks, published, has_other), state
