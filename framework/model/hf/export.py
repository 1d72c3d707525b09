"""Exports a model, with any adapters merged, as a folder that `transformers` loads."""

import functools
import itertools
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
from framework.model.hf.description import json_bytes
from framework.model.hf.family import ModelFamily
from framework.model.hf.folders import write_export
from framework.model.hf.general.conversion import as_published
from framework.model.hf.multimodal import LanguageModelOf
from framework.model.hf.repository import CONFIG, WEIGHTS, WEIGHTS_INDEX
from framework.model.hf.source import ModelSource
from framework.model.hf.weights import Initializer
from framework.model.ops.nf4 import rounded_to_nf4
from framework.model.spec.architecture import layer_of
from framework.model.spec.parameter_index import ParameterIndex
from framework.model.spec.peft import TOKEN_ROWS, token_rows_of
from framework.model.spec.tensor_names import renamed

SHARD_BYTES = 2 * 10**9
NO_FAMILY = "none of the Hugging Face families that Horseshoe writes has this architecture"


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
    convert = (
        _published_tensors if param_index.architecture.transformers else functools.partial(_stored_tensors, family)
    )
    tensors = convert(param_index, weights, getattr(torch, dtype))
    files = {**description, CONFIG: json_bytes(_config(source, description, dtype), description[CONFIG])}
    return write_export(folder, files, CONFIG, lambda staging: _write_weights(staging, tensors, shard_bytes))


def merged(
    param_index: ParameterIndex, base: Initializer, trained: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights of a model that has adapters, with the `trained` parameters merged in.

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
    config = dict(source.family.exported_config(json.loads(description[CONFIG])))
    for key in "transformers_weights", "quantization_config":  # They describe the base model's files.
        config.pop(key, None)
    if not any(name.endswith(".py") for name in description):
        config.pop("auto_map", None)
    for key, field in ("vocab_size", "vocab_size"), ("tie_word_embeddings", "share_embeddings_and_output_weights"):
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
        own_dtype = torch.float32 if name.endswith("expert_bias") or param_index[name].is_always_fp32 else dtype
        for place, tensor in zip(stored, to_stored(value, param_index[name], stored), strict=True):
            # safetensors refuses tensors that share their memory.
            tensor = tensor.to(own_dtype, copy=len(stored) > 1).contiguous()
            if place.expert is not None:
                experts[place.name].append(tensor)
                if len(experts[place.name]) != param_index.architecture.num_moe_experts:
                    continue
                tensor = torch.stack(experts.pop(place.name))
            yield renamed(place.name, family.saved_names), tensor


def _published_tensors(
    param_index: ParameterIndex, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """The same for a model that runs through the layers of `transformers`, which converts a layer at a time."""
    general = param_index.architecture.transformers
    assert general is not None
    for _, group in itertools.groupby(weights, key=lambda weight: layer_of(weight[0])):
        tensors = {
            general.tensor_name(name): value.to(torch.float32 if param_index[name].is_always_fp32 else dtype)
            for name, value in group
        }
        for key, tensor in as_published(general.config, tensors).items():
            yield key, tensor.clone(memory_format=torch.contiguous_format)


def _write_weights(folder: Path, tensors: Iterator[tuple[str, Tensor]], shard_bytes: int) -> None:
    """Writes one shard at a time. A shard's file name has the number of shards, so the files are renamed at the end."""
    contents: list[list[str]] = []
    total = 0
    while shard := _take_shard(tensors, shard_bytes):
        contents.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        save_file(shard, folder / str(len(contents)), metadata={"format": "pt"})
        shard.clear()
    if len(contents) == 1:
        (folder / "1").rename(folder / WEIGHTS)
        return
    files: dict[str, str] = {}
    for number, names in enumerate(contents, start=1):
        file = (folder / str(number)).rename(folder / f"model-{number:05}-of-{len(contents):05}.safetensors")
        files |= dict.fromkeys(names, file.name)
    (folder / WEIGHTS_INDEX).write_bytes(json_bytes({"metadata": {"total_size": total}, "weight_map": files}))


def _take_shard(tensors: Iterator[tuple[str, Tensor]], room: int) -> dict[str, Tensor]:
    shard = {}
    for name, tensor in tensors:
        shard[name] = tensor
        room -= tensor.nbytes
        if room <= 0:
            break
    return shard
