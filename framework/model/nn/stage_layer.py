"""What a pipeline stage does around each of its layers, whoever has written that layer."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from framework.model.nn.hooks import PassHooks, on_backward


class StageLayer(nn.Module):
    """Calls the hooks of data parallelism, and recomputes or skips the backward pass. A subclass has `_forward`."""

    can_split_tokens = False
    """Whether it works under context parallelism."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index
        self.recomputes = False
        self.forward_only = False
        self.hooks = PassHooks()
        self.microbatch_users: list[Any] = []
        """Its modules and adapters that must be told the microbatch before each forward pass."""

    def forward(self, hidden_states: Tensor, packed_seq_params: Any) -> Tensor:
        self.hooks.before_forward()
        if self.forward_only or not torch.is_grad_enabled():
            with torch.no_grad():
                output = self._forward(hidden_states.detach(), packed_seq_params)
        else:
            if not hidden_states.requires_grad:  # The backward pass ends here.
                hidden_states = hidden_states.detach().requires_grad_()
            run = self._forward
            if self.recomputes and self.training:  # by torch's checkpoint, as Megatron's needs CUDA
                run = functools.partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
            if self.hooks.follows_backward:
                output = run(on_backward(hidden_states, self.hooks.after_backward), packed_seq_params)
                output = on_backward(output, self.hooks.before_backward)
            else:
                output = run(hidden_states, packed_seq_params)
        self.hooks.after_forward()
        return output

    def _forward(self, hidden: Tensor, packing: Any) -> Tensor:
        raise NotImplementedError
