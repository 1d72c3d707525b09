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


def resume_from(checkpoint: CheckpointMetadata | None, job: Job) -> tuple[ResumeState, dict[str, Any]]:
    """Rewinds the run folder's metrics to the checkpoint, and also returns the state that was saved with it."""
    state = _saved_state(checkpoint, job) if checkpoint else {}
    is_inherited = checkpoint is not None and checkpoint.content["run_id"] != job.identity.id
    past = job.resume.origin if is_inherited and job.resume.origin else job.folder
    is_fork = is_inherited and job.resume.forks
    is_emergency = checkpoint is not None and files.is_emergency(checkpoint.name)
    step = checkpoint.step if checkpoint else 0
    reached = job.folder.furthest_step()
    if reached > step and not is_emergency:
        back = f"the checkpoint of step {step}" if checkpoint else "the start, as it has no checkpoint"
        print_warning(f"Step {reached} was not saved, so the run falls back to {back}.")
    last_logged = max(job.folder.furthest_step(ever=True), -1 if is_fork else past.furthest_step(ever=True))
    job.folder.rewind(step, past)
    TensorLog(job.folder.path).rewind(step, TensorLog(past.path))
    has_other = checkpoint is not None and not same_validation(checkpoint.content, job.terms)
    return ResumeState(checkpoint.step if checkpoint else None, is_emergency, is_fork, last_logged, has_other), state


def _saved_state(checkpoint: CheckpointMetadata, job: Job) -> dict[str, Any]:
    """Prints which settings have changed since the checkpoint, and drops the state that no longer applies."""
    notes = changes(checkpoint.content, job.terms)
    lines = "".join(f"\n       applied: {note}" for note in notes)
    action = "Weights of" if job.settings.trainer.skip_train else "Resume after"
    console().print(printable(f"{action} step {checkpoint.step}, from {short_path(checkpoint.folder.parent)}{lines}"))
    state = dict(checkpoint.content["state"])
    if notes or not job.total_steps:  # What stopped the run may have been fixed.
        state["stop_reason"] = None
    if not same_policy(checkpoint.content["config"], job.stored_config):
        state["clip"] = {}
    return state
