"""The output projection and the loss, without ever holding all the logits."""

import torch
from torch import Tensor

from framework.model.gradients import add_weight_gradient

LOGITS_AT_ONCE = 1 << 25
"""128 MiB in fp32: some 680 positions of a 49k vocabulary, which is enough for a fast matrix product."""


@torch.no_grad()
def head_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, scale: float | None, logits_at_once: int = LOGITS_AT_ONCE
) -> tuple[Tensor, Tensor | None]:
    """The summed cross-entropy of `hidden` (positions x width) against `targets`.

    With a `scale`, it also differentiates `scale` times that sum while the logits are at hand: the
    weight's gradient is added to `weight.grad`, and that of `hidden` is returned.
    """
    loss = hidden.new_zeros((), dtype=torch.float64)
    gradient = None if scale is None else torch.empty_like(hidden)
    rows = max(1, logits_at_once // len(weight))
    for start in range(0, len(hidden), rows):
        inputs, wanted = hidden[start : start + rows], targets[start : start + rows, None]
        logits = inputs @ weight.T
        logits -= logits.amax(dim=1, keepdim=True)
        wanted_logits = logits.gather(1, wanted)
        totals = logits.exp_().sum(dim=1, keepdim=True)
        loss += (totals.log() - wanted_logits).sum(dtype=torch.float64)
        if gradient is not None and scale is not None:
            logits *= scale / totals
            logits.scatter_add_(1, wanted, torch.full_like(totals, -scale))
            torch.mm(logits, weight, out=gradient[start : start + rows])
            add_weight_gradient(weight, logits, inputs)
    return loss, gradient
