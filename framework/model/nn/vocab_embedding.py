"""The table of the input embedding or the output head, with the vocabulary sharded over the tensor-parallel ranks."""

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from framework.model.nn.hooks import PassHooks
from framework.model.nn.vocab_adapters import HeadLora, TokenRows
from framework.model.ops.gradients import Lookup, Work
from framework.model.ops.kernels import RuntimeModule
from framework.model.ops.padding import aligned
from framework.model.spec.architecture import Architecture
from framework.model.spec.parameter_index import ParameterIndex
from framework.model.spec.peft import adapters_of, token_rows_of
from framework.model.spec.tensor_shard import shard_range


class VocabEmbedding(RuntimeModule):
    """A vocabulary-parallel embedding, or the weights of a `Head`. If those two are tied, one module is both."""

    def __init__(
        self,
        architecture: Architecture,
        group: dist.ProcessGroup,
        dtype: torch.dtype,
        logit_rows: int,
        is_only_head: bool,
    ) -> None:
        """`is_only_head` says that a microbatch uses it once, as the head. That use is then its whole backward pass."""
        super().__init__()
        self.hooks = PassHooks()
        self.is_only_head = is_only_head
        self.logit_rows = logit_rows
        self.group = group
        self.vocab_size = architecture.vocab_size
        self.own = range(*shard_range(self.vocab_size, group.rank(), group.size()))
        """This rank's tokens."""
        self._padding_idx = -1 if architecture.padding_idx is None else architecture.padding_idx % self.vocab_size
        self.weight = nn.Parameter(torch.empty(len(self.own), architecture.hidden_size, dtype=dtype))
        self.bias: nn.Parameter | None = None
        if is_only_head and architecture.transformers and architecture.transformers.has_head_bias:
            self.bias = nn.Parameter(torch.empty(len(self.own), dtype=dtype))
        self.softcap = architecture.final_logit_softcapping
        self._logits_buffer: Tensor | None = None
        self.adapter: TokenRows | HeadLora | None = None

    def add_adapters(self, name: str, param_index: ParameterIndex) -> None:
        """Registers what trains in place of the frozen weight `name`, if anything does."""
        if token_rows_of(name) in param_index:
            self.adapter = TokenRows(self, param_index.token_ids, self.own)
        for adapter in adapters_of(param_index, name):
            self.adapter = HeadLora(self, adapter, param_index, self.group)

    def forward(self, tokens: Tensor, submit: Callable[[Work], None]) -> Tensor:
        """Looks up this rank's tokens. Other ranks' tokens get zeros, so the sum over the group is the embedding."""
        self.hooks.before_forward()
        is_local = (tokens >= self.own.start) & (tokens < self.own.stop)
        trained = is_local & (tokens != self._padding_idx)
        rows = Lookup.apply((tokens - self.own.start) * is_local, trained, self.weight, submit)
        if isinstance(self.adapter, TokenRows):
            rows = self.adapter.replace(rows, tokens, trained, submit)
        self.hooks.after_forward()
        return rows * is_local[:, None]

    def logits(self, hidden: Tensor) -> Tensor:
        """All logits at once, for autograd in one process and without adapters. Training uses a `Head`."""
        logits = F.linear(hidden, self.weight, self.bias)
        return self.softcap * (logits / self.softcap).tanh() if self.softcap else logits

    @torch.no_grad()
    def prepared_weight(self) -> Tensor:
        """The weight in the form that the head's matmuls take."""
        runtime = self.runtime
        return runtime.copies.get(self.weight, lambda: runtime.kernels.linear.prepare(self.weight, runtime.dtype))

    def logits_buffer(self, like: Tensor) -> Tensor:
        """A reused buffer for `logit_rows` of logits. Allocating one this large at each call would grow the heap."""
        if self._logits_buffer is None:
            self._logits_buffer = like.new_empty(self.logit_rows, aligned(len(self.own)))
        return self._logits_buffer
