"""Exports adapters as a folder that the `peft` library loads."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from framework.config.settings import Lora
from framework.model.hf.adapter_tensors import to_peft
from framework.model.hf.conversion import read_tensor
from framework.model.hf.description import write_files
from framework.model.hf.folders import atomic_folder, write_json
from framework.model.hf.repository import ADAPTER_CONFIG, GENERATION_CONFIG
from framework.model.hf.source import BaseModel, ModelSource
from framework.model.hf.stored_adapter import ADAPTER_WEIGHTS, BASE_CHANGES, PREFIX, TOKEN_ROWS_KEY
from framework.model.hf.tokenizer import is_tokenizer_file
from framework.model.spec.architecture import EMBEDDING, HEAD
from framework.model.spec.parameter_index import NF4_BLOCK, ParameterIndex, expert_of
from framework.model.spec.peft import TOKEN_ROWS, Adapter, adapters_of
from framework.system.terminal import print_warning


def export_adapter(
    folder: Path,
    source: ModelSource,
    description: Mapping[str, bytes],
    trained: Mapping[str, Tensor],
    dtype: str,
    base: BaseModel,
) -> list[str]:
    """Writes all that has `trained`, with the tokenizer and the chat template."""
    index = source.param_index
    by_module: defaultdict[str, list[Adapter]] = defaultdict(list)  # Each expert has an adapter of its own.
    for adapter in (adapter for name in index for adapter in adapters_of(index, name)):
        by_module[adapter.module].append(adapter)
    saved = {
        tensor: trained[name]
        for name in index.trained
        if name in source.base_index or name == HEAD
        for tensor in _tensor_names(index, name)
    }
    rows = {
        index.tensor_names(name)[0].rpartition(".")[0]: trained[name] for name in trained if name.endswith(TOKEN_ROWS)
    }
    tensors = dict(_matrices(source, by_module, trained)) | saved
    tensors |= {f"{module}.{TOKEN_ROWS_KEY}": each for module, each in rows.items()}
    for name, tensor in source.adapter.whole.items() if source.adapter else ():
        if name not in saved:  # It is frozen, and differs from the base model's.
            module, _, attribute = name.rpartition(".")
            wrapper = ".token_adapter" * (module in rows) + ".base_layer" * (module in rows or module in by_module)
            tensors[f"{module}{wrapper}.{attribute}"] = read_tensor(tensor)

    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base.path}
    config |= _lora_config(source, {module: adapters[0] for module, adapters in by_module.items()})
    optional = {
        "revision": base.revision,
        "modules_to_save": list(dict.fromkeys(name.rpartition(".")[0] for name in saved)),
        "ensure_weight_tying": HEAD not in index and EMBEDDING in trained,
        "trainable_token_indices": dict.fromkeys(rows, index.token_ids),
    }
    written: list[str] = []
    with atomic_folder(folder, ADAPTER_CONFIG, written) as staging:
        cast = {PREFIX + name: each.to(getattr(torch, dtype), copy=True).contiguous() for name, each in tensors.items()}
        save_file(cast, staging / ADAPTER_WEIGHTS, metadata={"format": "pt"})
        own = GENERATION_CONFIG, "horseshoe.json"
        write_files(
            staging, {name: each for name, each in description.items() if is_tokenizer_file(name) or name in own}
        )
        if changes := _base_changes(source, base):
            write_json(staging / BASE_CHANGES, changes)
        write_json(staging / ADAPTER_CONFIG, config | {key: value for key, value in optional.items() if value})
    return written


def _base_changes(source: ModelSource, base: BaseModel) -> dict[str, Any]:
    """What `peft` will not know of the base. It warns where `transformers` cannot easily be made to match."""
    quantized = {name: spec for name, spec in source.param_index.items() if spec.quantized}
    if base.config_overrides:
        print_warning("The peft library needs this adapter's base loaded with the run's model.config_overrides.")
    if (size := source.architecture.vocab_size) != source.base_index.architecture.vocab_size:
        print_warning(
            f"This adapter has more tokens than its base. Load it with AutoPeftModelForCausalLM, or call "
            f"resize_token_embeddings({size}) on the base before PeftModel.from_pretrained."
        )
    if any(expert_of(name) is not None or spec.shape[1] % NF4_BLOCK for name, spec in quantized.items()):
        print_warning(
            "BitsAndBytesConfig rounds this model otherwise than the run did. The adapter's exact base is the hf/ of "
            "the same run with trainer.skip_train=true."
        )
    return {
        key: value
        for key, value in {"config_overrides": base.config_overrides, "nf4": bool(quantized)}.items()
        if value
    }


def _tensor_names(index: ParameterIndex, name: str) -> list[str]:
    """`peft` wraps a tied head and its embedding apart, so each gets the tensor."""
    return index.tensor_names(name) + index.tensor_names(HEAD) * (name == EMBEDDING and HEAD not in index)


def _matrices(
    source: ModelSource, by_module: Mapping[str, list[Adapter]], trained: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    assert source.family is not None
    for module, adapters in by_module.items():
        if expert_of(adapters[0].a) is not None:  # `peft` wraps the experts once for each parameter, gate and up first.
            module, _, parameter = module.rpartition(".")
            module += ".base_layer" * (parameter == "gate_up_proj" and f"{module}.down_proj" in by_module)
        for letter, names in ("A", [each.a for each in adapters]), ("B", [each.b for each in adapters]):
            values = [trained[name] for name in names]
            yield f"{module}.lora_{letter}.weight", to_peft(values, names[0], source.param_index, source.family)


def _lora_config(source: ModelSource, adapters: Mapping[str, Adapter]) -> dict[str, Any]:
    peft, specs = source.adaptation.peft, {module: source.param_index[each.a] for module, each in adapters.items()}
    assert isinstance(peft, Lora) and source.family is not None
    of_experts = [module for module, adapter in adapters.items() if expert_of(adapter.a) is not None]
    optional = {
        "target_parameters": of_experts,
        "rank_pattern": {module: spec.shape[0] for module, spec in specs.items() if spec.shape[0] != peft.rank},
        "alpha_pattern": {module: spec.lora_alpha for module, spec in specs.items() if spec.lora_alpha != peft.alpha},
        "lora_dropout": peft.dropout * (not of_experts),  # `peft` refuses the two together.
        "fan_in_fan_out": source.family.transposes,
    }
    targets = [module for module in adapters if module not in of_experts]
    return {"r": peft.rank, "lora_alpha": peft.alpha, "target_modules": targets} | {
        key: value for key, value in optional.items() if value
    }
