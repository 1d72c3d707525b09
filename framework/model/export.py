"""Writes a folder that `transformers` loads."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from framework.model.source import ModelSource
from framework.model.tokenizer import Tokenizer
from framework.model.weights import split

SHARD_BYTES = 2 << 30


def export(
    folder: Path,
    source: ModelSource,
    tokenizer: Tokenizer,
    weights: Iterable[tuple[str, Tensor]],
    dtype: str,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Holds one shard of `weights` at a time. `folder` appears only once it is whole."""
    partial = folder.with_name(f"{folder.name}.partial")
    partial.mkdir()
    try:
        _write_weights(partial, _shards(source, weights, getattr(torch, dtype), shard_bytes))
        tokenizer.save_pretrained(partial)
        tokens = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
        config = {**tokens, **source.config, "dtype": dtype}
        if "torch_dtype" in config:  # the same key, as transformers 4 spelled it
            config["torch_dtype"] = dtype
        _write_json(partial / "config.json", config)
        original = source.tokenizer_folder()
        if original and (original / "generation_config.json").exists():
            shutil.copyfile(original / "generation_config.json", partial / "generation_config.json")
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _shards(
    source: ModelSource, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype, shard_bytes: int
) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, value in weights:
        if sum(tensor.nbytes for tensor in shard.values()) >= shard_bytes:
            yield shard
            shard.clear()
        parts = split(name, value, source.architecture)
        for tensor, part in zip(source.family.tensor_names(name), parts, strict=True):
            # safetensors refuses tensors that share their memory.
            shard[tensor] = part.to(dtype, copy=len(parts) > 1).contiguous()
    yield shard


def _write_weights(folder: Path, shards: Iterable[dict[str, Tensor]]) -> None:
    contents: list[list[str]] = []
    total = 0
    for shard in shards:
        contents.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        save_file(shard, folder / str(len(contents)), metadata={"format": "pt"})
    if len(contents) == 1:
        (folder / "1").rename(folder / "model.safetensors")
        return
    files: dict[str, str] = {}
    for number, tensors in enumerate(contents, start=1):
        file = (folder / str(number)).rename(folder / f"model-{number:05}-of-{len(contents):05}.safetensors")
        files |= dict.fromkeys(tensors, file.name)
    _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files})


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
