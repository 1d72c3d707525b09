"""The adapters of a frozen embedding or head: trainable rows for some tokens, or LoRA.

The head differentiates its logits a block at a time and without autograd, so each has a backward pass of its own.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from framework.model.nn.adapters import register_adapter
from framework.model.ops.gradients import Lookup, Work
from framework.model.ops.linear import gradient_of
from framework.model.ops.randomness import dropout
from framework.model.spec.parameter_index import ParameterIndex
from framework.model.spec.peft import TOKEN_ROWS, Adapter, adapter_scale
from framework.system.devices import to_device


class TokenRows:
    """Rows that take the place of some tokens' frozen ones, as `trainable_token_indices` do in `peft`.

    Every tensor-parallel rank has them all, and uses those of the tokens in `own`, its share of the vocabulary.
    """

    def __init__(self, table: nn.Module, token_ids: Sequence[int], own: range) -> None:
        self._table = table
        self._token_ids = token_ids
        self._own = own
        weight = table.get_parameter("weight")
        table.register_parameter(TOKEN_ROWS, nn.Parameter(weight.new_empty(len(token_ids), weight.shape[1])))

    def replace(self, embedded: Tensor, tokens: Tensor, trained: Tensor, submit: Callable[[Work], None]) -> Tensor:
        """Puts these rows into the result of a lookup. Only the tokens that are `trained` give them a gradient."""
        is_here, numbers = (tokens[:, None] == self._indices[0]).max(dim=1)
        return torch.where(is_here[:, None], Lookup.apply(numbers, trained, self._rows, submit), embedded)

    def forward(self, logits: Tensor, inputs: Tensor, seed: tuple[int, ...]) -> None:
        _, numbers, columns = self._indices
        logits.index_copy_(1, columns, inputs @ self._rows[numbers].to(inputs.dtype).T)

    def backward(self, gradient: Tensor, inputs: Tensor, seed: tuple[int, ...]) -> Tensor:
        """Returns its term of the inputs' gradient, and zeroes its columns of `gradient`, that of the logits."""
        _, numbers, columns = self._indices
        own = gradient[:, columns]
        gradient.index_fill_(1, columns, 0)
        gradient_of(self._rows).index_add_(0, numbers, (own.T @ inputs).float())
        return own @ self._rows[numbers].to(own.dtype)

    @property
    def _rows(self) -> Tensor:
        return self._table.get_parameter(TOKEN_ROWS)

    @cached_property
    def _indices(self) -> list[Tensor]:
        """All the token ids. Then, of this rank's tokens, the numbers of their rows and their columns of the logits."""
        ids = np.array(self._token_ids, np.int64)
        (numbers,) = np.nonzero((ids >= self._own.start) & (ids < self._own.stop))
        return [to_device(each, self._rows.device) for each in (ids, numbers, ids[numbers] - self._own.start)]


class HeadLora:
    """A LoRA adapter of the head. B is sharded with the vocabulary."""

    def __init__(self, head: nn.Module, adapter: Adapter, param_index: ParameterIndex, tp: dist.ProcessGroup) -> None:
        self._head = head
        self._attributes = register_adapter(head, adapter, param_index, tp)
        self._scale = adapter_scale(param_index[adapter.a])
        self._dropout = param_index.lora_dropout

    def forward(self, logits: Tensor, inputs: Tensor, seed: tuple[int, ...]) -> None:
        a, b = (matrix.to(inputs.dtype) for matrix in self._matrices)
        logits.addmm_(self._drop(inputs, seed) @ a.T, b.T, alpha=self._scale)

    def backward(self, gradient: Tensor, inputs: Tensor, seed: tuple[int, ...]) -> Tensor:
        """Returns its term of the inputs' gradient, given that of the logits."""
        a, b = self._matrices
        dropped = self._drop(inputs, seed)
        low_gradient = gradient @ b.to(inputs.dtype) * self._scale
        gradient_of(b).add_(gradient.T @ (dropped @ a.to(inputs.dtype).T), alpha=self._scale)
        gradient_of(a).add_(low_gradient.T @ dropped)
        return self._drop(low_gradient @ a.to(inputs.dtype), seed)

    @property
    def _matrices(self) -> list[nn.Parameter]:
        return [self._head.get_parameter(attribute) for attribute in self._attributes]

    def _drop(self, rows: Tensor, seed: tuple[int, ...]) -> Tensor:
        return dropout(rows, self._dropout if self._head.training else 0.0, *seed, "head")
