"""Copies the cloud's shard files of a checkpoint to the edge, and back to a cloud that has lost them."""

import itertools
from pathlib import Path
from typing import Any

from framework.checkpoints import files
from framework.checkpoints.directory import CHUNK_BYTES, CheckpointDirectory, read_chunk, shard_files
from framework.errors import LinkError
from framework.link.frames import as_bytes, as_tensor, validated
from framework.protocol.commands import ListShardFiles, ReadChunk, WriteChunk
from framework.protocol.job import RankJob
from framework.trainer.command_client import CommandClient

_MOST_BYTES_A_PARAMETER = 64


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
