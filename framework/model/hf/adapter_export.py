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
from framework.model.hf.description import files_of_adapter, json_bytes
from framework.model.hf.folders import write_export
from framework.model.hf.repository import ADAPTER_CONFIG
from framework.model.hf.source import BaseModel, ModelSource
from framework.model.hf.stored_adapter import ADAPTER_WEIGHTS, BASE_CHANGES, PREFIX, TOKEN_ROWS_KEY
from framework.model.spec.architecture import EMBEDDING, HEAD
from framework.model.spec.blocks.experts import expert_of
from framework.model.spec.parameter import NF4_BLOCK
from framework.model.spec.peft import TOKEN_ROWS, Adapter, adapters_of, module_of
from framework.system.terminal import print_warning


def export_adapter(
    folder: Path,
    source: ModelSource,
    description: Mapping[str, bytes],
    trained: Mapping[str, Tensor],
    dtype: str,
    base: BaseModel,
) -> list[str]:
    """Writes the `trained` parameters, the tokenizer and the chat template. Returns the files' names."""
    index = source.param_index
    by_module: defaultdict[str, list[Adapter]] = defaultdict(list)  # Each expert has an adapter of its own.
    for adapter in (adapter for name in index for adapter in adapters_of(index, name)):
        by_module[adapter.module].append(adapter)
    saved: dict[str, Tensor] = {}
    for name in index.trained:
        if name in source.base_index or name == HEAD:
            saved |= dict.fromkeys(index.tensor_names(name), trained[name])
        if name == EMBEDDING and HEAD not in index:  # `peft` wraps a tied head and its embedding separately.
            saved |= dict.fromkeys(index.tensor_names(HEAD), trained[name])
    rows = {module_of(index, name): trained[name] for name in trained if name.endswith(TOKEN_ROWS)}
    tensors = dict(_matrices(source, by_module, trained)) | saved
    tensors |= {f"{module}.{TOKEN_ROWS_KEY}": each for module, each in rows.items()}
    for name, tensor in source.adapter.whole.items() if source.adapter else ():
        if name not in saved:  # It is frozen, and differs from the base model's.
            module, _, attribute = name.rpartition(".")
            if module in rows:
                module += ".token_adapter.base_layer"
            elif module in by_module:
                module += ".base_layer"
            tensors[f"{module}.{attribute}"] = read_tensor(tensor)

    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base.path}
    config |= _lora_config(source, {module: adapters[0] for module, adapters in by_module.items()})
    optional = {
        "revision": base.revision,
        "modules_to_save": list(dict.fromkeys(name.rpartition(".")[0] for name in saved)),
        "ensure_weight_tying": HEAD not in index and EMBEDDING in trained,
        "trainable_token_indices": dict.fromkeys(rows, index.token_ids),
    }
    files = files_of_adapter(description) | {ADAPTER_CONFIG: json_bytes(config | _without_empty(optional))}
    if changes := _base_changes(source, base):
        files[BASE_CHANGES] = json_bytes(changes)
    cast = {PREFIX + name: each.to(getattr(torch, dtype), copy=True).contiguous() for name, each in tensors.items()}
    return write_export(
        folder, files, ADAPTER_CONFIG, lambda staging: save_file(cast, staging / ADAPTER_WEIGHTS, {"format": "pt"})
    )


def _base_changes(source: ModelSource, base: BaseModel) -> dict[str, Any]:
    """Returns the changes to the base model that `peft` has no key for, and warns of those that need the user."""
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
            "BitsAndBytesConfig quantizes this model differently from the run. The adapter's exact base is the hf/ of "
            "the same run with trainer.skip_train=true."
        )
    return _without_empty({"config_overrides": base.config_overrides, "nf4": bool(quantized)})


def _matrices(
    source: ModelSource, by_module: Mapping[str, list[Adapter]], trained: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    assert source.family is not None
    for module, adapters in by_module.items():
        if expert_of(adapters[0].a) is not None:  # `peft` wraps the experts once for each parameter, gate and up first.
            module, _, parameter = module.rpartition(".")
            if parameter == "gate_up_proj" and f"{module}.down_proj" in by_module:
                module += ".base_layer"
        for letter, names in ("A", [each.a for each in adapters]), ("B", [each.b for each in adapters]):
            values = [trained[name] for name in names]
            yield f"{module}.lora_{letter}.weight", to_peft(values, names[0], source.param_index, source.family)


def _lora_config(source: ModelSource, adapters: Mapping[str, Adapter]) -> dict[str, Any]:
    peft = source.adaptation.peft
    specs = {module: source.param_index[each.a] for module, each in adapters.items()}
    assert isinstance(peft, Lora) and source.family is not None
    of_experts = [module for module, adapter in adapters.items() if expert_of(adapter.a) is not None]
    optional = {
        "target_parameters": of_experts,
        "rank_pattern": {module: spec.shape[0] for module, spec in specs.items() if spec.shape[0] != peft.rank},
        "alpha_pattern": {module: spec.lora_alpha for module, spec in specs.items() if spec.lora_alpha != peft.alpha},
        "lora_dropout": 0 if of_experts else peft.dropout,  # `peft` refuses the two together.
        "fan_in_fan_out": source.family.transposes,
    }
    targets = [module for module in adapters if module not in of_experts]
    return {"r": peft.rank, "lora_alpha": peft.alpha, "target_modules": targets} | _without_empty(optional)


def _without_empty(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value}
