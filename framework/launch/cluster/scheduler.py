"""Reads from the environment which job scheduler started this process: Slurm, submitit or torchrun."""

import os


def job_id() -> str | None:
    """The id that stays the same when the scheduler requeues this job."""
    return os.environ.get("SUBMITIT_LOCAL_JOB_ID") or os.environ.get("SLURM_JOB_ID")


def is_requeue_of(earlier_job: str | None) -> bool:
    """Whether this is `earlier_job`, requeued. A Slurm script may start many runs, but a submitit job is one run."""
    restarted = under_submitit() or os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    return restarted and earlier_job is not None and earlier_job == job_id()


def under_submitit() -> bool:
    return "SUBMITIT_FOLDER" in os.environ


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ
