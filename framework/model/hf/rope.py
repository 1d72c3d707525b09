"""Reads a Hugging Face config's rotary positions: `rope_parameters`, or before transformers 5 `rope_scaling`."""

import math
from collections.abc import Mapping
from typing import Any

from framework.errors import UserError
from framework.model.spec.architecture import RopeScaling

_KINDS = "default", "dynamic", "linear", "llama3", "yarn", "longrope"
_LENGTH = "original_max_position_embeddings"


def rope_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config's RoPE settings in either spelling, with their `rope_type` and without nulls."""
    rope = dict(config.get("rope_parameters") or config.get("rope_scaling") or {})
    if (config.get("rope_scaling") or rope) != rope:
        raise UserError("it has both rope_parameters and rope_scaling, and they differ. Put it all in rope_parameters.")
    rope = {key: value for key, value in rope.items() if value is not None}
    rope.setdefault("rope_type", rope.pop("type", "default"))
    return rope


def read_rope(
    rope: dict[str, Any], config: Mapping[str, Any], rotates_partly: bool, warnings: list[str]
) -> dict[str, Any]:
    """Converts `rope_parameters` to fields of `Architecture`. Keys that `transformers` ignores add `warnings`."""
    base = rope.pop("rope_theta", config["rope_theta"])
    kind = rope["rope_type"]
    if kind not in _KINDS:
        raise UserError(f"it has rope_type={kind}, and Horseshoe implements {', '.join(_KINDS)}.")
    fraction = rope.pop("partial_rotary_factor", config.get("partial_rotary_factor") or 1)
    if fraction != 1 and not rotates_partly:
        raise UserError(f"it has partial_rotary_factor={fraction}, which its family does not implement.")
    rope[_LENGTH] = config.get(_LENGTH) or rope.get(_LENGTH, config["max_position_embeddings"])
    if kind in ("yarn", "longrope"):
        rope.setdefault("factor", config["max_position_embeddings"] / rope[_LENGTH])
    mscale = rope.pop("mscale", None)
    all_dim = rope.pop("mscale_all_dim", None)
    if kind == "yarn" and mscale and all_dim:
        rope.setdefault("attention_factor", yarn_mscale(rope["factor"], mscale) / yarn_mscale(rope["factor"], all_dim))
    for key in sorted(rope.keys() - RopeScaling.__annotations__.keys()):
        warnings.append(f"has {key}={rope.pop(key)} in its rotary scaling, which is ignored, as in `transformers`")
    # Dynamic scaling only applies beyond max_position_embeddings, and no sample is longer than that.
    scaling = None if kind in ("default", "dynamic") else rope
    return {"rotary_base": base, "rotary_percent": fraction, "rope_scaling": scaling}


def yarn_mscale(factor: float, weight: float) -> float:
    """YaRN's correction of the attention's temperature, for a context that is `factor` times as long."""
    return 1 + 0.1 * weight * math.log(max(1, factor))
