"""Adds LoRA adapters to a `ParameterIndex`: which projections get them, and their names and shapes."""

from collections.abc import Iterator
from dataclasses import replace

from framework.errors import UserError
from framework.model.spec.architecture import layer_of
from framework.model.spec.parameter_index import COLUMNS, EXPERTS, ROWS, ParameterIndex, ParameterSpec
from framework.settings import Lora, LuLora, Peft

_LOCAL_FRACTION = 0.375


def adapter_names(name: str, projection: str) -> tuple[str, str]:
    """The global names of LoRA's A and B for one projection of the weight `name`."""
    module = name.removesuffix(".weight")
    return f"{module}.lora_A_{projection}", f"{module}.lora_B_{projection}"


def adapted_projections(param_index: ParameterIndex, name: str) -> list[str]:
    """The projections of the weight `name` that have adapters."""
    projections = param_index[name].projections if name.endswith(".weight") else ()
    return [projection for projection in projections if adapter_names(name, projection)[0] in param_index]


def with_adapters(param_index: ParameterIndex, peft: Peft) -> ParameterIndex:
    """Returns the index with the adapters that `peft` asks for, and with the base model frozen."""
    if not isinstance(peft, Lora):
        return param_index
    adaptable = {name: spec for name, spec in param_index.items() if _takes_adapters(name, spec)}
    known = list(dict.fromkeys(projection for spec in adaptable.values() for projection in spec.projections))
    targets = known if peft.target_modules == "all-linear" else peft.target_modules
    if unknown := [target for target in targets if target not in known]:
        experts = " Routed experts take no adapters." * bool(param_index.architecture.num_moe_experts)
        raise UserError(f"peft.target_modules has {unknown[0]}, but the model has only {', '.join(known)}.{experts}")

    local_layers, specs = _local_layers(peft, param_index.architecture.num_layers), {}
    for name, spec in param_index.items():
        specs[name] = replace(spec, learns=None)
        for projection in filter(spec.projections.__contains__, targets) if name in adaptable else ():
            local = peft if isinstance(peft, LuLora) and layer_of(name) in local_layers else None
            specs |= zip(adapter_names(name, projection), _adapter_specs(spec, projection, peft, local), strict=True)
    return replace(param_index, specs=specs, adapter_scale=peft.alpha / peft.rank)


def _takes_adapters(name: str, spec: ParameterSpec) -> bool:
    return layer_of(name) is not None and name.endswith(".weight") and bool(spec.projections) and EXPERTS not in name


def _local_layers(peft: Lora, layers: int) -> range:
    if not isinstance(peft, LuLora):
        return range(0)
    if peft.final_layer_index is None:
        return range(max(1, int(_LOCAL_FRACTION * layers)))
    if peft.final_layer_index >= layers:
        raise UserError(f"peft.final_layer_index={peft.final_layer_index}, but the model's last layer is {layers - 1}.")
    return range(peft.final_layer_index + 1)


def _adapter_specs(base: ParameterSpec, projection: str, peft: Lora, local: LuLora | None) -> Iterator[ParameterSpec]:
    """The specs of A and B. A is sharded like the base weight's columns, and B like its rows."""
    ratio = local.local_lr_ratio if local else peft.lr_ratio
    a = ParameterSpec((peft.rank, base.shape[1]), lora_matrix="A")
    b = ParameterSpec((base.projections[projection], peft.rank), lr_ratio=ratio, lora_matrix="B")
    for spec, axis in (a, COLUMNS), (b, ROWS):
        split = axis if base.split == axis else None
        partial = split is None and (base.split is not None or base.partial)
        yield replace(spec, split=split, partial=partial, learns="locally" if local else "backprop")
