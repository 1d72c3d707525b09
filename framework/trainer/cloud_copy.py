"""Carries the cloud's part of a checkpoint to the edge, and back to a cloud that has lost it."""

import itertools
from pathlib import Path
from typing import Any

from framework.checkpoints import files
from framework.checkpoints.directory import CHUNK_BYTES, CheckpointDirectory, read_chunk, shard_files
from framework.errors import LinkError
from framework.link.frames import Frame, as_bytes, as_tensor, validated
from framework.protocol.job import RankJob
from framework.trainer.command_client import CommandClient

_MOST_BYTES_A_PARAMETER = 64


def fetch_cloud_copy(commands: CommandClient, job: RankJob, folders: CheckpointDirectory, name: str) -> None:
    """Into the edge's `folders`. The copy appears only if it is sound, and holds nothing but the cloud's layers."""
    placement = job.placement
    room = CHUNK_BYTES + _MOST_BYTES_A_PARAMETER * sum(map(placement.parameters, range(1, placement.topology.ranks)))
    listing = commands.ask_cloud(Frame("list", {"name": name})).fields.get("rows")
    for file in validated(list[str], listing, "The reply to list"):
        for number in itertools.count():
            chunk = as_bytes(commands.ask_cloud(Frame("fetch", {"name": name, "file": file, "number": number})).tensors)
            if (room := room - len(chunk)) < 0:
                raise LinkError("The cloud's part of a checkpoint is larger than any could be.")
            folders.write_chunk(name, "cloud", file, number, chunk)
            if len(chunk) < CHUNK_BYTES:
                break

    parameters = job.source.param_index.trained
    theirs = {parameter for parameter in parameters if placement.grid.site(placement.owners(parameter)[0]) == "cloud"}
    for part in folders.staging(name, "cloud").glob("*.json"):
        content = files.read_sealed(part)
        files.check_digest(part.with_suffix(".safetensors"), str(content.get("sha256")))
        if not validated(dict[str, Any], content.get("pieces"), part.name).keys() <= theirs:
            raise LinkError(f"The cloud's {part.name} claims parameters that are the edge's.")
    folders.commit(name, "cloud")


def restore_cloud_copy(commands: CommandClient, name: str, copy: Path) -> None:
    for file in shard_files(copy):
        for number in range((copy / file).stat().st_size // CHUNK_BYTES + 1):
            chunk = {"bytes": as_tensor(read_chunk(copy, file, number))}
            commands.ask_cloud(Frame("put", {"name": name, "file": file, "number": number}, chunk))
    commands.ask_cloud(Frame("put", {"name": name, "file": None, "number": 0}))
