"""The output head's passes over hidden states. They take a block of positions at a time, and never hold all logits."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from framework.config.settings import Sampling
from framework.model.nn.vocab_embedding import VocabEmbedding
from framework.model.ops.linear import gradient_of
from framework.model.ops.padding import ALIGNMENT
from framework.model.ops.sampling import sample
from framework.model.spec.tensor_shard import shard_range
from framework.system.devices import autocast

FromLogits = Callable[[Tensor, Tensor], Tensor]
"""Maps a block of logits over the whole vocabulary, and its targets, to a number for each position."""

_FP32_COPIES = 4
"""Whole logits take about so many times the memory of a shard's, so their blocks are that much shorter."""


class HeadOutput(NamedTuple):
    """What one pass of the head gives for each position."""

    scores: Tensor
    """2 x positions, in fp32: the target's log-probability, and the value from the logits or 0."""
    is_top: Tensor | None
    """On request, whether the target is the most likely token."""
    hidden_gradient: Tensor | None


class Head:
    """A context manager that uses a vocabulary-parallel `table` as the head. All its ranks get the same results."""

    def __init__(self, table: VocabEmbedding, has_backward: bool = False) -> None:
        self._table = table
        self._has_backward = has_backward
        self._kernels = table.runtime.kernels

    def __enter__(self) -> "Head":
        self._table.hooks.before_forward()
        self._weight = self._table.prepared_weight()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: Any) -> None:
        if error is None:
            self._table.hooks.after_forward()
            if self._table.is_only_head and self._has_backward:
                self._table.hooks.after_backward()

    @torch.no_grad()
    def score(
        self,
        hidden: Tensor,
        targets: Tensor,
        gradient: Tensor | None = None,
        from_logits: FromLogits | None = None,
        with_top: bool = False,
        seed: tuple[int, ...] = (),
        temperature: float = 1.0,
    ) -> HeadOutput:
        """Scores the `targets` of `hidden`, positions x width.

        Given the `gradient` of a loss by the scores, it also differentiates while the logits are at hand: the
        weights' gradients are added to their `grad`, and that of `hidden` is returned.
        """
        scores = hidden.new_zeros(2, len(hidden), dtype=torch.float32)
        is_top = torch.empty_like(targets, dtype=torch.bool) if with_top else None
        hidden_gradient = None if gradient is None else torch.empty_like(hidden)
        for number, block in enumerate(self._blocks(len(hidden), are_gathered=from_logits is not None)):
            inputs = hidden[block].to(self._weight.dtype)
            block_seed = *seed, number
            logits = self._logits(inputs, block_seed)
            cap = self._table.softcap
            slopes = (logits / cap).square_().neg_().add_(1) if cap and gradient is not None else None
            logits = logits if temperature == 1 else logits.div_(temperature)
            if is_top is not None:
                is_top[block] = self._argmax(logits) == targets[block]
            of_log_probs, of_values = (None, None) if gradient is None else gradient[:, block]
            through_values = None
            if from_logits:
                scores[1, block], through_values = self._values(from_logits, logits, targets[block], of_values)
            scales = None if of_log_probs is None else -of_log_probs[:, None]
            scores[0, block] = -self._cross_entropy(targets[block], scales)
            if hidden_gradient is not None:  # The logits have become their own gradient.
                logits = logits if through_values is None else logits.add_(through_values)
                logits = logits if slopes is None else logits.mul_(slopes)
                logits = logits if temperature == 1 else logits.div_(temperature)
                hidden_gradient[block] = self._backward(logits, inputs, block_seed)
        return HeadOutput(scores, is_top, None if hidden_gradient is None else self._all_reduce(hidden_gradient))

    @torch.no_grad()
    def choose(self, hidden: Tensor, sampling: Sampling, uniforms: Tensor) -> Tensor:
        """For each row: the next token, its log-probability and the entropy, in float64.

        With a temperature, the row's number in `uniforms` decides the draw.
        """
        chosen = hidden.new_zeros(len(hidden), 3, dtype=torch.float64)
        for block in self._blocks(len(hidden), are_gathered=sampling.temperature > 0):
            logits = self._logits(hidden[block].to(self._weight.dtype), ())
            if sampling.temperature:
                whole = self._gathered(logits).float()
                tokens = sample(whole, sampling, uniforms[block])
                log_probs = (whole / sampling.temperature).log_softmax(dim=1)
                chosen[block, 1] = log_probs.gather(1, tokens[:, None])[:, 0]
                chosen[block, 2] = -(log_probs.exp() * log_probs).nansum(dim=1)
            else:
                tokens = self._argmax(logits)
                chosen[block, 1] = -self._cross_entropy(tokens, None)
            chosen[block, 0] = tokens
        return chosen

    def _blocks(self, positions: int, are_gathered: bool) -> list[slice]:
        shorter = _FP32_COPIES * self._table.group.size() if are_gathered else 1
        count = math.ceil(positions / max(1, self._table.logit_rows // shorter))
        return [slice(*shard_range(positions, block, count)) for block in range(count)]

    def _logits(self, inputs: Tensor, seed: tuple[int, ...]) -> Tensor:
        """Writes this rank's logits into the table's buffer."""
        logits = self._table.logits_buffer(self._weight)[: len(inputs), : len(self._weight)]
        for part in self._aligned_parts():
            self._kernels.linear.matmul(inputs, self._weight[part].T, out=logits[:, part])
        if adapter := self._table.adapter:
            adapter.forward(logits, inputs, seed)
        if self._table.bias is not None:
            logits += self._table.bias
        if cap := self._table.softcap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits

    def _backward(self, gradient: Tensor, inputs: Tensor, seed: tuple[int, ...]) -> Tensor:
        """Adds to the weights' gradients, given that of `_logits`, and returns this rank's term of the inputs'."""
        table = self._table
        kernel = self._kernels.linear
        if table.bias is not None and table.bias.requires_grad:
            gradient_of(table.bias).add_(gradient.sum(dim=0, dtype=torch.float32))
        terms = [table.adapter.backward(gradient, inputs, seed)] if table.adapter else []
        for part in self._aligned_parts():
            if table.weight.requires_grad:
                kernel.weight_gradient(gradient[:, part], inputs, gradient_of(table.weight)[part], accumulate=True)
            terms.append(kernel.input_gradient(gradient[:, part], self._weight[part]))
        return functools.reduce(torch.add, terms)

    def _aligned_parts(self) -> list[slice]:
        """Splits this rank's vocabulary after its last multiple of `ALIGNMENT`, since unaligned matmuls are slow."""
        tokens = len(self._weight)
        cuts = sorted({0, tokens - tokens % ALIGNMENT, tokens})
        return [slice(start, stop) for start, stop in itertools.pairwise(cuts)]

    def _cross_entropy(self, targets: Tensor, scales: Tensor | None) -> Tensor:
        """The cross-entropy of the logits in the buffer. Its padding columns get no probability and are no target."""
        own = self._table.own
        padded = self._table.logits_buffer(self._weight)[: len(targets)]
        columns = targets[:, None] - own.start
        if padded.shape[1] > len(own):
            padded[:, len(own) :].fill_(-torch.inf)
            columns.masked_fill_(columns >= len(own), -1)
        return self._kernels.cross_entropy(padded, columns, scales, self._all_reduce)

    def _values(
        self, from_logits: FromLogits, logits: Tensor, targets: Tensor, gradient: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The values of a block and, given their `gradient`, that of this rank's columns of the logits."""
        with torch.set_grad_enabled(gradient is not None), autocast(logits.device, None):
            whole = self._gathered(logits).detach().float().requires_grad_(gradient is not None)
            values = from_logits(whole, targets)
        if not values.requires_grad:
            return values, None
        (of_logits,) = torch.autograd.grad(values, whole, gradient)
        return values.detach(), of_logits[:, self._table.own.start : self._table.own.stop]

    def _gathered(self, logits: Tensor) -> Tensor:
        """The logits of the whole vocabulary. Its shards may differ in size."""
        ranks = self._table.group.size()
        if ranks == 1:
            return logits
        sizes = [len(range(*shard_range(self._table.vocab_size, rank, ranks))) for rank in range(ranks)]
        own = F.pad(logits, (0, max(sizes) - logits.shape[1]))
        shards = [torch.empty_like(own) for _ in sizes]
        dist.all_gather(shards, own, self._table.group)
        return torch.cat([shard[:, :size] for shard, size in zip(shards, sizes, strict=True)], dim=1)

    def _argmax(self, logits: Tensor) -> Tensor:
        """The most likely token for each row. Of tied tokens it returns the first."""
        largest, columns = logits.max(dim=1)
        largest = largest.float().nan_to_num()
        is_best = largest == self._all_reduce(largest.clone(), dist.ReduceOp.MAX)
        candidates = torch.where(is_best, self._table.own.start + columns, torch.iinfo(columns.dtype).max)
        return self._all_reduce(candidates, dist.ReduceOp.MIN)

    def _all_reduce(self, tensor: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        if self._table.group.size() > 1:
            dist.all_reduce(tensor, operation, self._table.group)
        return tensor
