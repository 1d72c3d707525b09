"""Finds the newest checkpoint that is whole on both sites."""

from pathlib import Path

from framework.checkpoints import files
from framework.checkpoints.files import CorruptCheckpoint
from framework.checkpoints.metadata import CheckpointMetadata, warn_skipped
from framework.errors import UserError
from framework.protocol.commands import OpenRun, VerifyCheckpoint
from framework.trainer.cloud_copy import restore_cloud_copy
from framework.trainer.command_client import CommandClient
from framework.trainer.job import Job


def choose_checkpoint(job: Job, client: CommandClient, attempt: str) -> CheckpointMetadata | None:
    """Leaves the ranks ready to load the checkpoint that it returns. Damaged ones are renamed, never to be chosen."""
    site = job.ranks.placement.grid.site(0)
    unknown = client.ask(OpenRun(list(job.resume.run_ids), attempt))
    chosen: CheckpointMetadata | None = None
    faults: dict[Path, CorruptCheckpoint] = {}
    for path, metadata in job.resume.checkpoints(site):
        if isinstance(metadata, CorruptCheckpoint):
            faults[path] = metadata
        elif fault := verify(job, client, metadata):
            faults[path] = fault
        else:
            chosen = metadata
            break
    if chosen is None and faults and unknown:
        raise UserError(
            f"The cloud does not know this run: {unknown[0].reason}. Start it where it ran before, or give it "
            "trainer.cloud_checkpoint_dir. Only the link.certs that began a run can reach it. If the cloud's disk is "
            "gone, choose another hydra.run.dir here."
        )
    if chosen is None and (job.resume.required or job.folder.checkpoints()):
        reasons = "".join(f"\n  {path.name}: {fault}" for path, fault in faults.items())
        raise UserError(f"There is no complete checkpoint to resume from.{reasons}")
    for path, fault in faults.items():
        if chosen and files.is_emergency(chosen.name) and files.is_emergency(path.name):
            continue  # Of two emergency checkpoints, the later is often not whole.
        warn_skipped(path, fault)
        if path.parent == job.resume.folders[site].own:
            path.rename(path.with_name(f"damaged-{attempt}-{path.name}"))
    return chosen


def verify(job: Job, client: CommandClient, metadata: CheckpointMetadata) -> CorruptCheckpoint | None:
    """Verifies a checkpoint, and returns its fault. The edge's copy, if any, replaces the cloud's damaged shards."""
    query = VerifyCheckpoint(metadata.name, metadata.content["stamp"])
    faults = client.ask(query)
    copy = metadata.folder.parent / "cloud"
    shared = metadata.folder.parent in job.resume.folders["cloud"].search_paths(metadata.name)
    separate = job.ranks.sites_are_separate or not shared
    if {fault.site for fault in faults} == {"cloud"} and separate and copy.is_dir():
        restore_cloud_copy(client, metadata.name, copy)
        faults = client.ask(query)
    return CorruptCheckpoint(faults[0].reason) if faults else None
