"""The embedding and the head: tables with a row a token, whose rows the tensor-parallel ranks share out."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from framework.model.architecture import Architecture
from framework.model.gradients import Lookup, Work, add_weight_gradient, product_dtype
from framework.model.pieces import share

LOGITS_AT_ONCE = 1 << 25
"""128 MiB in fp32: some 680 positions of a 49k vocabulary, which is enough for a fast matrix product."""


class Table(nn.Module):
    """A tied table is one module that is called for both jobs, so that FSDP2 sees its weight once."""

    def __init__(
        self,
        architecture: Architecture,
        group: dist.ProcessGroup,
        dtype: torch.dtype,
        logits_at_once: int = LOGITS_AT_ONCE,
    ) -> None:
        super().__init__()
        size, padding_idx = architecture.vocab_size, architecture.padding_idx
        self._group, self._padding_idx = group, -1 if padding_idx is None else padding_idx % size
        self._start, self._stop = share(size, group.rank(), group.size())
        self._positions_at_once = max(1, logits_at_once * group.size() // size)
        self.weight = nn.Parameter(torch.empty(self._stop - self._start, architecture.hidden_size, dtype=dtype))
        self._room: Tensor | None = None

    def forward(
        self,
        inputs: Tensor,
        targets: Tensor | None = None,
        scale: float | None = None,
        submit: Callable[[Work], None] | None = None,
    ) -> Any:
        """With a way to `submit` its gradient it is the embedding, and else the head, which chooses or has a loss."""
        if submit:
            return self._look_up(inputs, submit)
        return self._choose(inputs) if targets is None else self._loss(inputs, targets, scale)

    def _choose(self, hidden: Tensor) -> Tensor:
        """The likeliest token for each row, and of several the first."""
        logits, rows = F.linear(hidden, self.weight).float().nan_to_num().max(dim=1)
        is_best = logits == self._reduce(logits.clone(), dist.ReduceOp.MAX)
        return self._reduce(torch.where(is_best, self._start + rows, torch.iinfo(rows.dtype).max), dist.ReduceOp.MIN)

    def _look_up(self, tokens: Tensor, submit: Callable[[Work], None]) -> Tensor:
        """Tokens of other ranks get zeros, so the sum over the group is the embedding."""
        rows, ours = self._rows(tokens)
        trained = ours & (tokens != self._padding_idx)
        return Lookup.apply(rows, trained, self.weight, submit) * ours[:, None]

    @torch.no_grad()
    def _loss(self, hidden: Tensor, targets: Tensor, scale: float | None) -> tuple[Tensor, Tensor | None]:
        """The summed cross-entropy of `hidden` (positions x width), without ever holding all the logits.

        With a `scale`, it also differentiates `scale` times that sum while the logits are at hand: the
        weight's gradient is added to `weight.grad`, and that of `hidden` is returned.
        """
        weight = self.weight.to(product_dtype(self.weight))
        loss = hidden.new_zeros((), dtype=torch.float64)
        gradient = None if scale is None else torch.empty_like(hidden)
        for start in range(0, len(hidden), self._positions_at_once):
            positions = slice(start, start + self._positions_at_once)
            inputs, (wanted, ours) = hidden[positions].to(weight.dtype), self._rows(targets[positions, None])
            logits = torch.mm(inputs, weight.T, out=self._room_for_logits(weight)[: len(inputs)]).float()
            logits -= self._reduce(logits.amax(dim=1, keepdim=True), dist.ReduceOp.MAX)
            wanted_logits = logits.gather(1, wanted) * ours
            wanted_logits, totals = self._reduce(torch.stack([wanted_logits, logits.exp_().sum(dim=1, keepdim=True)]))
            loss += (totals.log() - wanted_logits).sum(dtype=torch.float64)
            if gradient is not None and scale is not None:
                logits *= scale / totals
                slopes = logits.scatter_add_(1, wanted, ours * -scale).to(weight.dtype)
                gradient[positions] = slopes @ weight
                if self.weight.requires_grad:
                    add_weight_gradient(self.weight, slopes, inputs)
        return loss, None if gradient is None else self._reduce(gradient)

    def _room_for_logits(self, weight: Tensor) -> Tensor:
        """Always the same. So large a block would rarely find a gap in the heap, which would grow by it."""
        if self._room is None or self._room.dtype != weight.dtype:
            self._room = weight.new_empty(self._positions_at_once, len(weight))
        return self._room

    def _rows(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's row on this rank, or 0, and whether this rank has it."""
        ours = (tokens >= self._start) & (tokens < self._stop)
        return (tokens - self._start) * ours, ours

    def _reduce(self, tensor: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        if self._group.size() > 1:
            dist.all_reduce(tensor, operation, self._group)
        return tensor
