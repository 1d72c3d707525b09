"""How far a model lets samples share a prefix, so that the results are those of separate samples."""

import bisect
from dataclasses import dataclass

import numpy as np

from framework.model.spec.blocks import all_blocks
from framework.model.spec.parameter_index import ParameterIndex


@dataclass(frozen=True)
class Sharing:
    """The conditions under which equal tokens of two samples have equal hidden states."""

    lookahead: int = 0
    """The number of following tokens that must be equal too, since multi-token prediction reads them."""
    length_limits: tuple[int, ...] = ()
    """Samples that are on different sides of one of these lengths share nothing."""
    may_regroup: bool = True
    """False if the result depends on which samples are in one microbatch. They then stay where they would be."""

    def kind(self, tokens: np.ndarray) -> int:
        """A number that is equal for the samples that may share."""
        return bisect.bisect_left(self.length_limits, len(tokens))

    def shared_tokens(self, earlier: np.ndarray, tokens: np.ndarray) -> int:
        """How many of a sample's first `tokens` it can take from an `earlier` one. Its last is always its own."""
        if self.kind(earlier) != self.kind(tokens):
            return 0
        length = min(len(earlier), len(tokens))
        differs = earlier[:length] != tokens[:length]
        first = int(differs.argmax())
        equal = first if differs[first] else length
        return max(0, min(equal - self.lookahead, len(tokens) - 1))


def sharing_of(index: ParameterIndex, training: bool) -> Sharing | None:
    """The conditions for this model, or `None` if it can share nothing."""
    model = index.architecture
    if obstacle_to_sharing(index, training):
        return None
    limits = tuple(sorted({limit for block in all_blocks(model) for limit in block.length_limits}))
    if not training:
        return Sharing(length_limits=limits)
    balances_microbatches = model.moe_router_load_balancing_type == "aux_loss" and model.moe_aux_loss_coeff > 0
    learns_locally = any(spec.learns == "locally" for spec in index.values())
    depends_on_microbatch = learns_locally or bool(model.num_moe_experts and balances_microbatches)
    return Sharing(model.mtp_num_layers, limits, may_regroup=not depends_on_microbatch)


def obstacle_to_sharing(index: ParameterIndex, training: bool) -> str | None:
    """Names what makes equal tokens unequal, or may."""
    model = index.architecture
    if model.has_users_layers:
        return "a layer_spec of your own"
    if any(block.needs_whole_samples for block in all_blocks(model)):
        return "layers that need whole samples, such as recurrent ones"
    if training and (model.has_dropout or index.lora_dropout):
        return "dropout"
    if training and model.num_moe_experts and model.moe_expert_capacity_factor:
        return "the experts' capacity"
    return None
