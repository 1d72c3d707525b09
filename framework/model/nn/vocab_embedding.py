"""The embedding and the head: tables with a row a token, whose rows the tensor-parallel ranks share out."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from framework.model.ops.gradients import Lookup, Work, add_weight_gradient
from framework.model.ops.kernels import RuntimeModule
from framework.model.spec.architecture import Architecture
from framework.model.spec.tensor_shard import shard_range


class VocabEmbedding(RuntimeModule):
    """A tied table is one module that is called for both jobs, so that FSDP2 sees its weight once."""

    def __init__(
        self, architecture: Architecture, group: dist.ProcessGroup, dtype: torch.dtype, logit_rows: int
    ) -> None:
        super().__init__()
        size, padding_idx = architecture.vocab_size, architecture.padding_idx
        self._group, self._padding_idx = group, -1 if padding_idx is None else padding_idx % size
        self._start, self._stop = shard_range(size, group.rank(), group.size())
        self._positions_at_once = logit_rows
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
        weight = self._prepared_weight()
        logits, rows = self.runtime.kernels.linear.matmul(hidden.to(weight.dtype), weight.T).float().nan_to_num().max(1)
        is_best = logits == self._reduce(logits.clone(), dist.ReduceOp.MAX)
        return self._reduce(torch.where(is_best, self._start + rows, torch.iinfo(rows.dtype).max), dist.ReduceOp.MIN)

    def _look_up(self, tokens: Tensor, submit: Callable[[Work], None]) -> Tensor:
        """Tokens of other ranks get zeros, so the sum over the group is the embedding."""
        ours = (tokens >= self._start) & (tokens < self._stop)
        trained = ours & (tokens != self._padding_idx)
        return Lookup.apply((tokens - self._start) * ours, trained, self.weight, submit) * ours[:, None]

    @torch.no_grad()
    def _loss(self, hidden: Tensor, targets: Tensor, scale: float | None) -> tuple[Tensor, Tensor | None]:
        """The summed cross-entropy of `hidden` (positions x width), without ever holding all the logits.

        With a `scale`, it also differentiates `scale` times that sum while the logits are at hand: the
        weight's gradient is added to `weight.grad`, and that of `hidden` is returned.
        """
        kernels, weight = self.runtime.kernels, self._prepared_weight()
        loss = hidden.new_zeros((), dtype=torch.float64)
        gradient = None if scale is None else torch.empty_like(hidden)
        blocks = -(-len(hidden) // self._positions_at_once)
        for block in range(blocks):
            positions = slice(*shard_range(len(hidden), block, blocks))
            inputs = hidden[positions].to(weight.dtype)
            logits = kernels.linear.matmul(inputs, weight.T, out=self._room_for_logits(weight, len(inputs)))
            loss += kernels.cross_entropy(logits, targets[positions, None] - self._start, scale, self._reduce)
            if gradient is not None:  # The logits have become their own gradient.
                gradient[positions] = kernels.linear.input_gradient(logits, weight)
                if self.weight.requires_grad:
                    add_weight_gradient(kernels.linear, self.weight, logits, inputs)
        return loss, None if gradient is None else self._reduce(gradient)

    def _prepared_weight(self) -> Tensor:
        runtime = self.runtime
        return runtime.copies.get(self.weight, lambda: runtime.kernels.linear.prepare(self.weight, runtime.dtype))

    def _room_for_logits(self, weight: Tensor, positions: int) -> Tensor:
        """Always the same memory. So large a block would rarely find a gap in the heap, which would grow by it."""
        if self._room is None:
            self._room = weight.new_empty(self._positions_at_once, len(weight))
        return self._room[:positions]

    def _reduce(self, tensor: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        if self._group.size() > 1:
            dist.all_reduce(tensor, operation, self._group)
        return tensor
