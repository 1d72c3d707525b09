"""Exports a model, with any adapters merged, as a folder that `transformers` loads."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from framework.model.hf.adapter_tensors import merge
from framework.model.hf.conversion import to_stored
from framework.model.hf.description import with_content, write_files
from framework.model.hf.family import ModelFamily
from framework.model.hf.folders import atomic_folder, write_json
from framework.model.hf.multimodal import LanguageModelOf
from framework.model.hf.source import ModelSource
from framework.model.hf.weights import Initializer
from framework.model.ops.nf4 import rounded_to_nf4
from framework.model.spec.parameter_index import ParameterIndex
from framework.model.spec.peft import TOKEN_ROWS, token_rows_of
from framework.model.spec.tensor_names import renamed

SHARD_BYTES = 2 * 10**9
NO_FAMILY = "none of the Hugging Face families that Horseshoe writes has this architecture"
_OF_THE_BASE_WEIGHTS = "transformers_weights", "quantization_config"


def export(
    folder: Path,
    source: ModelSource,
    description: Mapping[str, bytes],
    weights: Iterable[tuple[str, Tensor]],
    dtype: str,
    shard_bytes: int = SHARD_BYTES,
) -> list[str]:
    """Writes a Hugging Face model folder, with one shard of `weights` in memory at a time. Returns the files' names."""
    assert source.family is not None
    family = source.family.text if isinstance(source.family, LanguageModelOf) else source.family
    param_index = replace(source.param_index, module_names=family.module_names)
    written: list[str] = []
    with atomic_folder(folder, "config.json", written) as staging:
        tensors = _stored_tensors(family, param_index, weights, getattr(torch, dtype))
        _write_weights(staging, _group_into_shards(tensors, shard_bytes))
        config = with_content(description["config.json"], _config(source, description, dtype))
        write_files(staging, {**description, "config.json": config})
    return written


def merged(
    param_index: ParameterIndex, base: Initializer, trained: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights of a model that has adapters, with all that has `trained` merged in.

    A quantized weight has the values that the adapters were trained on, and not the original ones.
    """
    for name, spec in param_index.items():
        if spec.learns is None:
            value = rounded_to_nf4(base(name)) if spec.quantized else base(name)
            if (rows := trained.get(token_rows_of(name))) is not None:
                value = value.float().index_put((torch.tensor(param_index.token_ids),), rows.float())
            yield name, merge(value, name, param_index, trained.__getitem__)
        elif not spec.lora_matrix and not name.endswith(TOKEN_ROWS):
            yield name, trained[name]


def _config(source: ModelSource, description: Mapping[str, bytes], dtype: str) -> dict[str, Any]:
    """The base model's config, with what training and the export have changed."""
    assert source.family is not None
    config = source.family.exported_config(json.loads(description["config.json"]))
    gone = {*_OF_THE_BASE_WEIGHTS, *(() if any(name.endswith(".py") for name in description) else ["auto_map"])}
    config = {key: value for key, value in config.items() if key not in gone}
    for key, field in {
        "vocab_size": "vocab_size",
        "tie_word_embeddings": "share_embeddings_and_output_weights",
    }.items():
        implied = None if isinstance(source.family, LanguageModelOf) else getattr(source.base_index.architecture, field)
        if config.get(key, implied) != getattr(source.architecture, field):
            config[key] = getattr(source.architecture, field)
    return config | dict.fromkeys(config.keys() & {"dtype", "torch_dtype"} or {"dtype"}, dtype)


def _stored_tensors(
    family: ModelFamily, param_index: ParameterIndex, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Converts the weights to the tensors of the family's published files."""
    experts: defaultdict[str, list[Tensor]] = defaultdict(list)
    for name, value in weights:
        stored = family.stored_as(param_index, name)
        # A router's bias is far larger than the differences in it that decide between experts.
        own_dtype = torch.float32 if name.endswith("expert_bias") else dtype
        for place, tensor in zip(stored, to_stored(value, param_index[name], stored), strict=True):
            # safetensors refuses tensors that share their memory.
            tensor = tensor.to(own_dtype, copy=len(stored) > 1).contiguous()
            if place.expert is not None:
                experts[place.name].append(tensor)
                if len(experts[place.name]) != param_index.architecture.num_moe_experts:
                    continue
                tensor = torch.stack(experts.pop(place.name))
            yield renamed(place.name, family.saved_names), tensor


def _group_into_shards(tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if size >= shard_bytes:
            yield shard
            shard.clear()
            size = 0
        shard[name] = tensor
        size += tensor.nbytes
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
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files})
