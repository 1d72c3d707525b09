"""Adds adapters to a `ParameterIndex`: which modules get them, their names and shapes, and what else trains."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from framework.config.settings import Lora, LuLora, QLora
from framework.errors import UserError
from framework.model.spec.architecture import EMBEDDING, HEAD, layer_of
from framework.model.spec.blocks.experts import EXPERTS, expert_of
from framework.model.spec.parameter import COLUMNS, ROWS, ParameterSpec
from framework.model.spec.parameter_index import ParameterIndex
from framework.model.spec.tensor_names import ends_with, fused_experts_name

T = TypeVar("T")

ALL_LINEAR = "all-linear"
NORMS = "norms"
TOKEN_ROWS = "trainable_tokens"
"""The attribute of a frozen embedding or head that holds the rows which train."""
_LOCAL_FRACTION = 0.375


class Adapter(NamedTuple):
    """Names one pair of LoRA matrices, and what it adapts."""

    module: str
    """What `peft` calls the module, or for routed experts the parameter, that it adapts."""
    a: str
    b: str
    projection: str | None
    """The one projection of the weight that it adapts. With `None` it adapts the whole weight."""


def possible_adapters(param_index: ParameterIndex, name: str) -> list[Adapter]:
    """Lists the adapters that the parameter `name` can take: one for each of its tensors in `transformers`."""
    if name != HEAD and not _is_linear(name, param_index[name]):
        return []
    tensors = param_index.tensor_names(name)
    if name == HEAD and tensors != ["lm_head.weight"]:
        return []
    if expert_of(name) is not None:  # `transformers` fuses all of a layer's experts into two tensors.
        tensors = [fused_experts_name(name, tensors[0])]
    modules = [tensor.removesuffix(".weight") for tensor in tensors]
    projections: Iterable[str | None] = param_index[name].projections if len(modules) > 1 else [None]
    prefix = name.removesuffix("weight")
    keys = [module.rpartition(".")[2] for module in modules]
    return [
        Adapter(module, f"{prefix}lora_A_{key}", f"{prefix}lora_B_{key}", projection)
        for module, key, projection in zip(modules, keys, projections, strict=True)
    ]


def adapters_of(param_index: ParameterIndex, name: str) -> list[Adapter]:
    return [adapter for adapter in possible_adapters(param_index, name) if adapter.a in param_index]


def adapter_scale(a: ParameterSpec) -> float:
    """LoRA's `alpha / rank`, from the spec of the matrix A."""
    return a.lora_alpha / a.shape[0]


def token_rows_of(table: str) -> str:
    """The global name of the trained rows of the embedding or the head."""
    return table.removesuffix("weight") + TOKEN_ROWS


def module_of(param_index: ParameterIndex, name: str) -> str:
    """The name in `transformers` of the module that holds the parameter `name`."""
    return param_index.tensor_names(name)[0].rpartition(".")[0]


def adapts_head(peft: Lora) -> bool:
    return "lm_head" in _targets(peft)


def with_adapters(param_index: ParameterIndex, peft: Lora, token_ids: Sequence[int] = ()) -> ParameterIndex:
    """Returns the index with the base model frozen, and with what `peft` and the new tokens train in its place."""
    if isinstance(peft, LuLora) and param_index.architecture.transformers:
        raise UserError("peft=lu_lora does not work with the layers of `transformers`. Choose peft=lora.")
    chosen = _choose_modules(param_index, _targets(peft))
    saved = _saved_parameters(param_index, peft.modules_to_save)
    for key in "rank_pattern", "alpha_pattern":
        for pattern in getattr(peft, key) or ():
            if not any(_matches(module, pattern) for module in chosen):
                raise UserError(f"peft.{key} has {pattern}, which names none of peft.target_modules.")
    if adapts_head(peft) and HEAD in saved:
        raise UserError("lm_head is in both peft.target_modules and peft.modules_to_save. Choose one.")
    if adapts_head(peft) and token_ids:
        raise UserError(
            "The peft library cannot load an adapter on lm_head together with trained rows of tokens. Move lm_head "
            "from peft.target_modules to peft.modules_to_save."
        )

    local_layers = _local_layers(peft, param_index.architecture.num_layers)
    specs = {}
    for name, spec in param_index.items():
        quantized = isinstance(peft, QLora) and _is_linear(name, spec)
        specs[name] = spec if name in saved else replace(spec, learns=None, quantized=quantized)
        for adapter in (each for each in possible_adapters(param_index, name) if each.module in chosen):
            local = peft if isinstance(peft, LuLora) and layer_of(name) in local_layers else None
            specs |= zip((adapter.a, adapter.b), _adapter_specs(spec, adapter, peft, local), strict=True)
        if token_ids and name in (EMBEDDING, HEAD) and name not in saved:
            specs[token_rows_of(name)] = ParameterSpec((len(token_ids), spec.shape[1]), partial=True)
    adapted = replace(param_index, specs=specs, token_ids=tuple(token_ids), lora_dropout=peft.dropout)
    has_local_experts = any(spec.learns == "locally" and EXPERTS in name for name, spec in specs.items())
    if adapted.forward_only_layers < len(local_layers) or has_local_experts:
        raise UserError(
            f"Under peft=lu_lora, no gradient reaches the embedding or layers 0 to {local_layers[-1]}, and routed "
            "experts have no local rule. Leave them out of peft.modules_to_save and peft.target_modules, and set "
            "no model.new_tokens, or choose peft=lora."
        )
    return adapted


def _targets(peft: Lora) -> list[str]:
    return [peft.target_modules] if isinstance(peft.target_modules, str) else peft.target_modules


def _is_linear(name: str, spec: ParameterSpec) -> bool:
    return layer_of(name) is not None and name.endswith(".weight") and bool(spec.projections) and len(spec.shape) == 2


def is_routed_experts(module: str) -> bool:
    return ends_with(module.rpartition(".")[0], "experts")


def _matches(module: str, target: str) -> bool:
    """Whether `target` names the module. Routed experts need `experts` in the name, as their adapters are large."""
    if not is_routed_experts(module):
        return ends_with(module, target) or (target == ALL_LINEAR and module != "lm_head")
    return "experts" in target and (ends_with(module, target) or ends_with(module.rpartition(".")[0], target))


def _choose_modules(param_index: ParameterIndex, targets: Sequence[str]) -> set[str]:
    names = (name for specs in param_index.by_layer.values() for name in specs)
    modules = [adapter.module for name in names for adapter in possible_adapters(param_index, name)]
    chosen = {target: [module for module in modules if _matches(module, target)] for target in targets}
    if unknown := [target for target, found in chosen.items() if not found]:
        known = (
            "experts" if is_routed_experts(module) else module.rpartition(".")[2] for module in [*modules, "lm_head"]
        )
        raise UserError(
            f"peft.target_modules has {unknown[0]}, but the model has only {', '.join(dict.fromkeys(known))}."
            + (" To train the embedding, put it in peft.modules_to_save." if "embed" in unknown[0] else "")
        )
    return {module for found in chosen.values() for module in found}


def _saved_parameters(param_index: ParameterIndex, modules: Sequence[str]) -> set[str]:
    """The parameters that `modules_to_save` names. A tied head and the embedding are one."""
    names: dict[str, list[str]] = {}
    norm = r"norm|^ln(_|\d|$)" if param_index.architecture.transformers else r"layernorm$"
    for name in [*param_index, HEAD]:
        if re.search(norm, name.split(".")[-2]) and not name.startswith("mtp."):
            names[name] = [module_of(param_index, name), NORMS]
        elif name == EMBEDDING:
            names[name] = [module_of(param_index, name), "embed_tokens"]
        elif name.startswith(("embedding.", "output_layer.")):
            names[name] = [module_of(param_index, name)]
    saved = set()
    for module in modules:
        if not (found := [name for name, known in names.items() if any(ends_with(each, module) for each in known)]):
            known = dict.fromkeys(each.rpartition(".")[2] for aliases in names.values() for each in aliases)
            raise UserError(f"peft.modules_to_save has {module}, but it takes only {', '.join(known)}.")
        saved |= {param_index.head if name == HEAD else name for name in found}
    return saved


def _local_layers(peft: Lora, layers: int) -> range:
    if not isinstance(peft, LuLora):
        return range(0)
    if peft.final_layer_index is None:
        return range(max(1, int(_LOCAL_FRACTION * layers)))
    if peft.final_layer_index >= layers:
        raise UserError(f"peft.final_layer_index={peft.final_layer_index}, but the model's last layer is {layers - 1}.")
    return range(peft.final_layer_index + 1)


def _adapter_specs(base: ParameterSpec, adapter: Adapter, peft: Lora, local: LuLora | None) -> Iterator[ParameterSpec]:
    """The specs of A and B. A is sharded like the base weight's columns, and B like its rows."""
    rank = _by_pattern(peft.rank_pattern, adapter.module, peft.rank)
    alpha = _by_pattern(peft.alpha_pattern, adapter.module, peft.alpha)
    a = ParameterSpec((rank, base.shape[1]), lora_matrix="A", lora_alpha=alpha)
    rows = base.projections[adapter.projection] if adapter.projection else base.shape[0]
    b = ParameterSpec((rows, rank), lr_ratio=local.local_lr_ratio if local else peft.lr_ratio, lora_matrix="B")
    if not adapter.projection and len(base.projections) > 1:
        b = replace(b, projections=base.projections, groups=base.groups)
    for spec, axis in (a, COLUMNS), (b, ROWS):
        split = axis if base.split == axis else None
        partial = split is None and (base.split is not None or base.partial)
        yield replace(spec, split=split, partial=partial, learns="locally" if local else "backprop")


def _by_pattern(values: Mapping[str, T] | None, module: str, default: T) -> T:
    return next((value for pattern, value in (values or {}).items() if _matches(module, pattern)), default)
