"""Copies the cloud's shard files of a checkpoint to the edge, and back to a cloud that no longer has them."""

import itertools
import shutil
from pathlib import Path
from typing import Any

from framework.checkpoints import files
from framework.checkpoints.directory import CHUNK_BYTES, CheckpointDirectory, checkpoints_in, read_chunk, shard_files
from framework.checkpoints.files import CorruptCheckpoint, UnreadableCheckpoint
from framework.checkpoints.metadata import CheckpointMetadata
from framework.checkpoints.shard_files import ShardReader
from framework.errors import LinkError, StorageError, UserError
from framework.link.frames import as_bytes, as_tensor, validated
from framework.model.spec.tensor_shard import TensorShard
from framework.protocol.commands import ForgetRun, ListShardFiles, ReadChunk, WriteChunk
from framework.protocol.job import RankJob
from framework.system.terminal import console, print_warning
from framework.trainer.command_client import CommandClient

BYTES_A_PARAMETER = 12
"""In a checkpoint under AdamW."""
_MOST_BYTES_A_PARAMETER = 64
_OR_LEAVE = "or leave the cloud's shards there, with link.leave_shards=true"


def checkpoints_that_move(keep: int | None, keep_best: bool, steps: int) -> int:
    """The most that a run has at its end. If it keeps all, only the last and the best can be foreseen."""
    return min((keep or 1) + keep_best, steps)


def check_room(job: RankJob, folders: CheckpointDirectory, checkpoints: int) -> None:
    """Raises `UserError` if the edge's disk could not hold so many whole checkpoints, with those that it has."""
    index = job.source.param_index
    needed = checkpoints * BYTES_A_PARAMETER * sum(index[name].size for name in index.trained)
    used = sum(file.stat().st_size for file in folders.own.glob("step-*/*/rank-*"))
    free = shutil.disk_usage(next(path for path in (folders.own, *folders.own.parents) if path.exists())).free
    if needed > used + free:
        raise UserError(
            f"At the end, the cloud's shards move to {folders.own}. For {checkpoints} whole checkpoints, that needs up "
            f"to {needed / 1e9:,.1f} GB, and it has room for {(used + free) / 1e9:,.1f} GB. Set "
            f"trainer.checkpoint_dir, keep fewer with callbacks.checkpoint.keep, {_OR_LEAVE}."
        )


def take_from_cloud(client: CommandClient, job: RankJob, folders: CheckpointDirectory, has_trained: bool) -> None:
    """Has the cloud delete the run, once each of its checkpoints is whole on the edge.

    A job that has only evaluated fetches nothing, since its run may be unfinished.
    """
    for path, step, is_emergency in checkpoints_in(folders.own):
        if (has_trained and is_emergency) or not _fault(job, path):
            continue
        if not has_trained:
            return
        console().print(f"Moving the cloud's shards of step {step} to the edge.")
        try:
            fetch_cloud_copy(client, job, folders, path.name)
            fault = _fault(job, path)
        except (OSError, CorruptCheckpoint, UnreadableCheckpoint) as error:
            fault = error
        if fault:
            raise StorageError(
                f"{path} could not be made whole on the edge, so the cloud has deleted nothing: {fault}. Make room or "
                f"delete that checkpoint, {_OR_LEAVE}. Then resume."
            )
    if not (left := client.ask_cloud(ForgetRun()).rows):
        console().print("The cloud has deleted its checkpoints and its log of this run.")
    elif has_trained:
        print_warning(
            f"The cloud still has checkpoints in {left[0].reason:.300}. It deletes none of an unfinished run that this "
            "one has resumed from, and none in a folder that it shares with the edge."
        )


def _fault(job: RankJob, checkpoint: Path) -> Exception | None:
    """What keeps the edge from reading every trained parameter from this folder."""
    try:
        reader = ShardReader([checkpoint], CheckpointMetadata.read(checkpoint).content["stamp"])
        for name in job.source.param_index.trained:
            reader.check(name, TensorShard.full(job.source.param_index[name].shape))
    except (CorruptCheckpoint, UnreadableCheckpoint) as error:
        return error
    return None


def fetch_cloud_copy(client: CommandClient, job: RankJob, folders: CheckpointDirectory, name: str) -> None:
    """Copies them into the edge's `folders`, where they appear only if sound and of nothing but the cloud's layers."""
    placement = job.placement
    room = CHUNK_BYTES + _MOST_BYTES_A_PARAMETER * sum(map(placement.parameters, range(1, placement.topology.ranks)))
    for file in client.ask_cloud(ListShardFiles(name)).rows:
        for number in itertools.count():
            chunk = as_bytes(client.ask_cloud(ReadChunk(name, file, number)).tensors)
            room -= len(chunk)
            if room < 0:
                raise LinkError("The cloud's shards of a checkpoint are larger than any could be.")
            folders.write_chunk(name, "cloud", file, number, chunk)
            if len(chunk) < CHUNK_BYTES:
                break

    parameters = job.source.param_index.trained
    theirs = {parameter for parameter in parameters if placement.grid.site(placement.owners(parameter)[0]) == "cloud"}
    for index in folders.staging(name, "cloud").glob("*.json"):
        content = files.read_sealed(index)
        files.check_digest(index.with_suffix(".safetensors"), str(content.get("sha256")))
        if not validated(dict[str, Any], content.get("pieces"), index.name).keys() <= theirs:
            raise LinkError(f"The cloud's {index.name} claims parameters that are the edge's.")
    folders.commit(name, "cloud")


def restore_cloud_copy(client: CommandClient, name: str, copy: Path) -> None:
    """Sends the edge's `copy` back to the cloud."""
    for file in shard_files(copy):
        for number in range((copy / file).stat().st_size // CHUNK_BYTES + 1):
            chunk = {"bytes": as_tensor(read_chunk(copy, file, number))}
            client.ask_cloud(WriteChunk(name, file, number, tensors=chunk))
    client.ask_cloud(WriteChunk(name))
