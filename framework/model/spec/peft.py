"""Which weights get adapters, and what those are called. It needs no torch."""

from collections.abc import Iterator
from dataclasses import replace

from framework.errors import UserError
from framework.model.spec.architecture import layer_of
from framework.model.spec.parameter_index import COLUMNS, EXPERTS, ROWS, ParameterIndex, ParameterSpec
from framework.settings import Lora, LuLora, Peft

_LOCAL_SHARE = 0.375


def adapter_names(weight: str, part: str) -> tuple[str, str]:
    """Of the matrices A and B for one of the `parts` of the weight with this global name."""
    module = weight.removesuffix(".weight")
    return f"{module}.lora_A_{part}", f"{module}.lora_B_{part}"


def adapted_parts(param_index: ParameterIndex, weight: str) -> list[str]:
    parts = param_index[weight].parts if weight.endswith(".weight") else ()
    return [part for part in parts if adapter_names(weight, part)[0] in param_index]


def with_adapters(param_index: ParameterIndex, peft: Peft) -> ParameterIndex:
    """All that it held before is frozen."""
    if not isinstance(peft, Lora):
        return param_index
    places = {name: weight for name, weight in param_index.items() if _takes_adapters(name, weight)}
    known = list(dict.fromkeys(part for weight in places.values() for part in weight.parts))
    targets = known if peft.target_modules == "all-linear" else peft.target_modules
    if unknown := [target for target in targets if target not in known]:
        experts = " Routed experts take no adapters." * bool(param_index.architecture.num_moe_experts)
        raise UserError(f"peft.target_modules has {unknown[0]}, but the model has only {', '.join(known)}.{experts}")

    local_layers, weights = _local_layers(peft, param_index.architecture.num_layers), {}
    for name, weight in param_index.items():
        weights[name] = replace(weight, learns=None)
        for part in filter(weight.parts.__contains__, targets) if name in places else ():
            local = peft if isinstance(peft, LuLora) and layer_of(name) in local_layers else None
            weights |= zip(adapter_names(name, part), _pair(weight, part, peft, local), strict=True)
    return replace(param_index, weights=weights, adapter_scale=peft.alpha / peft.rank)


def _takes_adapters(name: str, weight: ParameterSpec) -> bool:
    return layer_of(name) is not None and name.endswith(".weight") and bool(weight.parts) and EXPERTS not in name


def _local_layers(peft: Lora, layers: int) -> range:
    if not isinstance(peft, LuLora):
        return range(0)
    if peft.final_layer_index is None:
        return range(max(1, int(_LOCAL_SHARE * layers)))
    if peft.final_layer_index >= layers:
        raise UserError(f"peft.final_layer_index={peft.final_layer_index}, but the model's last layer is {layers - 1}.")
    return range(peft.final_layer_index + 1)


def _pair(base: ParameterSpec, part: str, peft: Lora, local: LuLora | None) -> Iterator[ParameterSpec]:
    """A is split as the base's columns are, and B as its rows."""
    ratio = local.local_lr_ratio if local else peft.lr_ratio
    for shape, axis, lr_ratio in (
        ((peft.rank, base.shape[1]), COLUMNS, 1.0),
        ((base.parts[part], peft.rank), ROWS, ratio),
    ):
        split = axis if base.split == axis else None
        partial = split is None and (base.split is not None or base.partial)
        yield ParameterSpec(shape, split, partial, learns="locally" if local else "backprop", lr_ratio=lr_ratio)
