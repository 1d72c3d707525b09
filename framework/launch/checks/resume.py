"""Decides before launch whether a run may resume, and whether there is anything left for it to do."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from framework.checkpoints.changes import changes
from framework.checkpoints.metadata import CheckpointMetadata
from framework.checkpoints.resume import Resume, cloud_directory, find_resume, resume_path, run_id_in_checkpoints
from framework.config.settings import Settings
from framework.errors import UserError
from framework.launch.cluster import scheduler
from framework.runs.exports import export_fault
from framework.runs.folder import DamagedFile, Identity, RunFolder
from framework.runs.migration import listed_exports
from framework.system.terminal import print_warning, short_path
from framework.trainer.job import Job


def is_requeued(folder: RunFolder) -> bool:
    """Whether the scheduler has requeued the job that was started in this folder, which then resumes."""
    return any(scheduler.is_requeue_of(start["scheduler_job"]) for start in folder.starts())


def find_resume_point(all_settings: Settings, folder: RunFolder, identity: Identity) -> tuple[Identity, Resume]:
    """Returns the run's identity and where it resumes from. A folder that holds a run accepts only that run."""
    settings = all_settings.trainer
    if all_settings.link.site == "cloud":  # The edge decides what resumes, so a cloud may always have its folder back.
        if folder.has_run and "data" in folder.config():
            raise folder.taken()
        return identity, Resume({"cloud": cloud_directory(settings, folder)})
    asked = resume_path(settings)
    if not folder.has_run:
        folder.check_unused()
        identity = replace(identity, resumes=str(asked) if asked else None)
        return identity, find_resume(settings, folder, identity)
    folder.check_idle()
    if settings.resume is None:
        raise folder.taken()
    try:
        stored = folder.identity()
    except DamagedFile as error:
        run_id = run_id_in_checkpoints(settings, folder)
        if run_id is None and not folder.has_own_config:  # Those files are another program's.
            folder.check_unused()
        print_warning(f"{error} It is rebuilt from this command and the checkpoints.")
        stored = replace(identity, id=run_id or identity.id, resumes=str(asked) if asked else None)
    resume = find_resume(settings, folder, stored)
    if asked and str(asked) != stored.resumes and resume.run_ids[1] != stored.id:
        raise folder.taken()
    if identity.sweep and identity.name != stored.name:
        raise UserError(
            f"{folder.path} holds the job {stored.name}, and not {identity.name}. Add new values at the end."
        )
    return stored, resume


def finished_summary(job: Job) -> dict[str, Any] | None:
    """Returns the summary of a run that has finished with these settings and inputs, and still has its exports."""
    folder = job.folder
    summary = folder.summary()
    if not summary or summary["status"] != "finished" or not folder.has_config(job.stored_config, job.start):
        return None
    finished = f"{short_path(folder.path)} had finished"
    exports = listed_exports(summary, job.config, bool(job.identity.sweep), bool(job.ranks.source.family))
    if changed := [name for name, before in _earlier_inputs(job).items() if job.start["inputs"].get(name) != before]:
        what = " and ".join("the model's weights" if name == "model" else f"the {name} samples" for name in changed)
        if {"model", "train"} & set(changed) or not folder.checkpoints():
            raise UserError(f"{finished}, but {what} have changed since. Choose another hydra.run.dir for a new run.")
        print_warning(f"{finished}, but {what} have changed since, so it is evaluated again.")
    elif fault := export_fault(folder.path, exports):
        print_warning(f"{finished}, but {fault}, so it is exported again.")
    else:
        return summary
    return None


def _earlier_inputs(job: Job) -> dict[str, str]:
    """The fingerprints of the last start. If run.json is damaged, a checkpoint has that of the training samples."""
    starts = job.folder.starts()
    if starts and starts[-1]["inputs"]:
        return starts[-1]["inputs"]
    newest, _ = _newest_checkpoint(job)
    return {"train": newest.content["data"]} if newest else {}


def check_resume(job: Job, in_place: bool) -> None:
    """Checks the job against the newest readable checkpoint's metadata. The ranks check its tensors."""
    newest, faults = _newest_checkpoint(job)
    if newest:
        changes(newest.content, job.terms)
        home = RunFolder(Path(newest.content["run_folder"]))
        shares_folders = newest.content["folders"] and home != job.folder and home.has_run
        if shares_folders and home.identity().id == job.identity.id:
            raise UserError(
                f"{job.folder.path} is a copy of {home.path}, and would overwrite its checkpoints. Give one of them as "
                "trainer.resume, with a new hydra.run.dir."
            )
        if 0 < job.total_steps < newest.step:
            raise UserError(
                f"The checkpoint is of step {newest.step}, and this run would end at step {job.total_steps}. Raise "
                "trainer.steps or trainer.epochs."
            )
    elif job.resume.required or (in_place and job.folder.checkpoints()):
        reasons = "".join(f"\n  {fault}" for fault in faults)
        raise UserError(f"trainer.resume={job.settings.trainer.resume} has no complete checkpoint.{reasons}")
    elif in_place and job.folder.furthest_step() > 0 and not job.folder.has_config(job.stored_config, job.start):
        raise UserError(
            f"{job.folder.path} holds a run with other settings, and no checkpoint to resume from. Choose another "
            "hydra.run.dir."
        )


def _newest_checkpoint(job: Job) -> tuple[CheckpointMetadata | None, list[Exception]]:
    """Returns the newest readable checkpoint, and the faults of those that are newer."""
    faults: list[Exception] = []
    for _, record in job.resume.checkpoints(job.ranks.placement.grid.site(0)):
        if isinstance(record, CheckpointMetadata):
            return record, faults
        faults.append(record)
    return None, faults
