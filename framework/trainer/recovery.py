"""Finds the newest checkpoint that is whole on both sites."""

import functools
from pathlib import Path

from framework.checkpoints import files
from framework.checkpoints.files import Damaged
from framework.checkpoints.metadata import CheckpointMetadata, warn_skipped
from framework.errors import UserError
from framework.trainer.cloud_copy import restore_cloud_copy
from framework.trainer.command_client import CommandClient
from framework.trainer.job import Job


def choose_checkpoint(job: Job, commands: CommandClient, attempt: str) -> CheckpointMetadata | None:
    """The ranks are left ready to load it. Damaged ones are renamed, so that they cannot come back to life."""
    site = job.ranks.placement.grid.site(0)
    strangers = commands.ask("open", run_ids=list(job.resume.run_ids), attempt=attempt)
    chosen: CheckpointMetadata | None = None
    faults: dict[Path, Damaged] = {}
    for path, record in job.resume.records(site):
        if isinstance(record, Damaged):
            faults[path] = record
        elif fault := _fault(job, commands, record):
            faults[path] = fault
        else:
            chosen = record
            break
    if chosen is None and faults and strangers:
        raise UserError(
            f"The cloud does not know this run: {strangers[0][1]}. Start it where it ran before, or give it "
            "trainer.cloud_checkpoint_dir. If its disk is gone, choose another hydra.run.dir here."
        )
    if chosen is None and (job.resume.required or job.folder.checkpoints()):
        reasons = "".join(f"\n  {path.name}: {fault}" for path, fault in faults.items())
        raise UserError(f"There is no whole checkpoint to go on from.{reasons}")
    for path, fault in faults.items():
        if chosen and files.is_emergency(chosen.name) and files.is_emergency(path.name):
            continue  # Of two rescues, the later is often not whole.
        warn_skipped(path, fault)
        if path.parent == job.resume.folders[site].own:
            path.rename(path.with_name(f"damaged-{attempt}-{path.name}"))
    return chosen


def _fault(job: Job, commands: CommandClient, record: CheckpointMetadata) -> Damaged | None:
    """If only the cloud's part is wanting and the edge has a copy, the cloud gets that back."""
    check = functools.partial(commands.ask, "check", name=record.name, stamp=record.content["stamp"])
    faults, copy = check(), record.folder.parent / "cloud"
    shared = record.folder.parent in job.resume.folders["cloud"].searched(record.name)
    apart = job.ranks.sites_are_separate or not shared
    if {site for site, _ in faults} == {"cloud"} and apart and copy.is_dir():
        restore_cloud_copy(commands, record.name, copy)
        faults = check()
    return Damaged(faults[0][1]) if faults else None
