"""Balances experts with no auxiliary loss, as DeepSeek-V3 and Megatron's `moe_router_enable_expert_bias` do."""

from collections.abc import Iterable

from torch import Tensor

from framework.model.spec.architecture import Architecture

_DEFAULT_RATE = 1e-3


def loads_to_steps(loads: Iterable[Tensor], tokens: int, model: Architecture) -> None:
    """Replaces each expert's count of tokens, in place, with the amount to subtract from its bias.

    That is the update rate if the expert got more than the mean share of the step's `tokens`, and minus the rate if it
    got less. The loads are whole numbers, so no layout can round them differently.
    """
    rate = model.other_fields.get("moe_router_bias_update_rate", _DEFAULT_RATE)
    mean = tokens * model.moe_router_topk / (model.num_moe_experts or 1)
    for load in loads:
        load.copy_((load.double() - mean).sign() * rate)
