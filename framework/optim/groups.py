"""Assigns parameters to the groups of `optimizer.groups`, by patterns of their names."""

import fnmatch
from collections.abc import Sequence

from framework.config.settings import ParameterGroup
from framework.errors import UserError
from framework.model.spec.parameter_index import ParameterIndex


def assign_groups(param_index: ParameterIndex, groups: Sequence[ParameterGroup]) -> dict[str, ParameterGroup]:
    """Maps each trained parameter that a pattern matches to the first such group."""
    assigned: dict[str, ParameterGroup] = {}
    for group in groups:
        if not (names := [name for name in param_index.trained if _matches(group.pattern, name, param_index)]):
            example = param_index.trained[len(param_index.trained) // 2]
            raise UserError(
                f"optimizer.groups: pattern={group.pattern} matches no parameter that trains. Their names are like "
                f"{param_index.tensor_names(example)[0]}, and * stands for any text."
            )
        if assigned.keys() >= set(names):
            raise UserError(
                f"optimizer.groups: earlier groups take all that pattern={group.pattern} matches. Put it before them."
            )
        assigned = dict.fromkeys(names, group) | assigned
    return assigned


def frozen_parameters(param_index: ParameterIndex, groups: Sequence[ParameterGroup]) -> list[str]:
    frozen = [name for name, group in assign_groups(param_index, groups).items() if group.frozen]
    if len(frozen) == len(param_index.trained):
        raise UserError("optimizer.groups freezes every parameter. Put a group for those that train first.")
    return frozen


def _matches(pattern: str, parameter: str, param_index: ParameterIndex) -> bool:
    """A pattern may be of Megatron's name or of Hugging Face's."""
    if fnmatch.fnmatchcase(parameter, pattern):
        return True
    names = param_index.tensor_names(parameter)
    matched = fnmatch.filter(names, pattern)
    if matched and matched != names:
        raise UserError(
            f"optimizer.groups: pattern={pattern} matches {matched[0]}, which is fused with others into {parameter}. "
            f"Match all of them, as *{parameter.split('.')[-2]}* does."
        )
    return bool(matched)
