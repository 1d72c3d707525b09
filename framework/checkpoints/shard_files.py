"""Writes and reads a checkpoint's shard files: each rank's shards of the weights and of the optimizer's state."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from framework.checkpoints import files
from framework.checkpoints.files import CorruptCheckpoint
from framework.model.spec.tensor_shard import TensorShard
from framework.system import disk

WEIGHT = "weight"
State = dict[str, Any]
"""One parameter's state: its `WEIGHT` in fp32, and whatever tensors and numbers the optimizer keeps for it."""


def write_shard(file: Path, stamp: str, tensor_shards: Mapping[str, TensorShard], states: Mapping[str, State]) -> None:
    """Writes a rank's shard of a checkpoint: the safetensors file, then `file`, the JSON that describes it."""
    flat = {f"{name}/{key}": value for name, state in states.items() for key, value in state.items()}
    tensors = {key: value for key, value in flat.items() if isinstance(value, Tensor)}
    tensor_file = file.with_suffix(".safetensors")
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        save_file({key: tensor.cpu() for key, tensor in tensors.items()}, tensor_file)
    except SafetensorError as error:
        raise OSError(f"{tensor_file}: {error}") from None
    disk.sync(tensor_file)
    content = {
        "stamp": stamp,
        "sha256": disk.digest(tensor_file),
        "pieces": {name: shard.axes for name, shard in tensor_shards.items()},
        "numbers": {key: value for key, value in flat.items() if key not in tensors},
    }
    disk.write(file, files.seal(content))


@dataclass
class _ShardFile:
    file: Path
    content: dict[str, Any]

    @cached_property
    def fault(self) -> CorruptCheckpoint | None:
        try:
            files.check_digest(self.file, self.content["sha256"])
        except CorruptCheckpoint as error:
            return error
        return None


class ShardReader:
    """Reads any shard of any parameter, resharding from the files with this `stamp` in or under `folders`.

    A file's checksum is verified when the file is first needed.
    """

    def __init__(self, folders: Iterable[Path], stamp: str) -> None:
        self._folders = list(dict.fromkeys(folders))
        self._unreadable: list[CorruptCheckpoint] = []
        self._tensor_shards: defaultdict[str, list[tuple[TensorShard, _ShardFile]]] = defaultdict(list)
        for file in (file for folder in self._folders for file in files.find(folder, "rank-*.json")):
            try:
                source = _ShardFile(file.with_suffix(".safetensors"), files.read_sealed(file))
            except CorruptCheckpoint as error:
                self._unreadable.append(error)
                continue
            if source.content["stamp"] == stamp:
                for name, axes in source.content["pieces"].items():
                    self._tensor_shards[name].append((TensorShard.from_json(axes), source))

    def check(self, name: str, shard: TensorShard) -> dict[TensorShard, _ShardFile]:
        """Returns the stored shards that cover `shard`, with their files. Raises if some are missing."""
        sources: dict[TensorShard, _ShardFile] = {}
        faults = []
        for stored, source in self._tensor_shards[name]:
            if stored not in sources and any(shard.overlaps(stored)):
                if source.fault:
                    faults.append(source.fault)
                else:
                    sources[stored] = source
        boxes = (box for stored in sources for box, _ in shard.overlaps(stored))
        if sum(math.prod(side.stop - side.start for side in box) for box in boxes) < math.prod(shard.shape):
            missing = CorruptCheckpoint(f"{name} is incomplete in {' or '.join(map(str, self._folders))}")
            raise [*faults, *self._unreadable, missing][0]
        return sources

    def read(self, name: str, shard: TensorShard, only: str | None = None) -> State:
        """Reads a parameter's state. Tensors shaped like the weight are cut to `shard`; the rest is read whole."""
        state: State = {WEIGHT: torch.empty(shard.shape)}
        for stored, source in self.check(name, shard).items():
            numbers = source.content["numbers"]
            with safe_open(source.file, framework="pt") as file:
                for entry in file.keys() + list(numbers):
                    owner, _, key = entry.partition("/")
                    if owner != name or only not in (None, key):
                        continue
                    value = numbers[entry] if entry in numbers else file.get_tensor(entry)
                    if isinstance(value, Tensor) and value.shape == stored.shape:
                        shard.fill(state.setdefault(key, value.new_empty(shard.shape)), {stored: value})
                    else:
                        state[key] = value.clone() if isinstance(value, Tensor) else value
        return state


def copy_to_host(states: Mapping[str, State]) -> dict[str, State]:
    """Copies states to host memory, safe from the next update."""
    return {
        name: {key: value.to("cpu", copy=True) if isinstance(value, Tensor) else value for key, value in state.items()}
        for name, state in states.items()
    }
