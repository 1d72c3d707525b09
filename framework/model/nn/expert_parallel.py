"""Takes each token to the experts that it has chosen, on this rank or on others, and brings their outputs back."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import mappings
from torch import Tensor

from framework.model.ops.experts import Permutation
from framework.model.ops.padding import pad_rows

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Runs a rank's experts on rows that are sorted by expert, given where each expert's rows end, and their gates."""


def dispatch(
    experts: Experts, tokens: Tensor, choices: Tensor, gates: Tensor, count: int, ep: dist.ProcessGroup
) -> Tensor:
    """Returns the sum of each token's experts' outputs. `choices` and `gates` are tokens x top-k, of `count` experts.

    The ranks of `ep` each have an equal share of the experts, in order.
    """
    if ep.size() > 1:  # A dropped token has a gate of 0. It is sorted behind the last expert, and stays here.
        choices = choices.masked_fill(gates == 0, count)
    permutation = Permutation.of(choices, count)
    rows = permutation.permute(tokens)
    gates = gates.flatten().index_select(0, permutation.order)
    if ep.size() == 1:
        return permutation.unpermute(experts(rows, permutation.ends, gates))

    outgoing = permutation.ends.diff(prepend=permutation.ends.new_zeros(1)).long().view(ep.size(), -1)
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=ep)
    sent, received = torch.stack([outgoing, incoming]).sum(dim=2).tolist()  # The host must wait for these sizes.
    arrived, their_gates = (mappings.all_to_all(ep, tensor[: sum(sent)], received, sent) for tensor in (rows, gates))

    # They come sorted by sender first, and by expert within that.
    own = torch.arange(outgoing.shape[1], device=tokens.device)
    targets = own.repeat(ep.size()).repeat_interleave(incoming.flatten(), output_size=len(arrived))
    by_expert = Permutation.of(targets[:, None], len(own))
    outputs = experts(by_expert.permute(arrived), by_expert.ends, their_gates.index_select(0, by_expert.order))
    returned = mappings.all_to_all(ep, by_expert.unpermute(outputs), sent, received)
    return permutation.unpermute(pad_rows(returned, len(rows)))
