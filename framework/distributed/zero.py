"""ZeRO stages 1 to 3, on PyTorch's FSDP2. With one shard, as at stage 0, nothing is wrapped."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from framework.model.nn.rank_model import RankModel
from framework.model.nn.vocab_embedding import VocabEmbedding
from framework.system.compat import fsdp_param_groups, reduce_scatter_single


class ZeroSharding:
    """Shards a model with FSDP2, and decides when its gradients are reduce-scattered.

    Each module with a weight is an FSDP2 unit, so that each can have its own communication dtype. The experts of a
    layer are one unit, since they are computed together.

    From stage 2, a gradient is reduced as soon as a microbatch has added to it, whether in a backward pass or later.
    Those of the embedding and the head come from two stages and are reduced once, at the end of the step.
    """

    def __init__(
        self,
        model: RankModel,
        communication_dtypes: Mapping[nn.Module, torch.dtype],
        param_dtype: torch.dtype,
        stage: int,
        group: dist.ProcessGroup,
        device: torch.device,
    ) -> None:
        self._stage = stage
        self._root: Any = None
        members: dict[nn.Module, list[nn.Module]] = {}
        for module in communication_dtypes if group.size() > 1 else ():
            members.setdefault(model.computed_with(module), []).append(module)
        self._units: list[Any] = list(members)
        if not self._units:
            return
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # We write to no such view.
        mesh = DeviceMesh.from_group(group, device.type)
        policy = MixedPrecisionPolicy(None if param_dtype == torch.float32 else param_dtype, cast_forward_inputs=False)
        for unit in self._units:
            for parameter in unit.parameters():
                if parameter.requires_grad:  # FSDP2 sums gradients in the dtype of the shards.
                    parameter.data = parameter.data.float()
            fully_shard(unit, mesh=mesh, reshard_after_forward=stage == 3, mp_policy=policy)
            if policy.param_dtype:
                unit.register_forward_pre_hook(_keep_gradients_in_fp32)
            unit.set_gradient_divide_factor(1)  # The loss is divided by the tokens of all replicas already.
            unit.set_force_sum_reduction_for_comms(True)
            wire = functools.reduce(torch.promote_types, (communication_dtypes[module] for module in members[unit]))
            unit.set_custom_reduce_scatter(_ReduceScatterIn(wire))
            unit.set_unshard_in_backward(not isinstance(unit, VocabEmbedding))
        self._root = fully_shard(model, mesh=mesh)
        self._root.set_reshard_after_backward(stage == 3)
        model.runtime.queue.after_deferred = lambda module: _reduce_scatter_gradients(model.computed_with(module))

    def begin_round(self) -> None:
        for unit in self._units:
            unit.set_requires_gradient_sync(self._stage >= 2 and not isinstance(unit, VocabEmbedding))
        if self._units:
            self._root.set_is_last_backward(False)

    def end_round(self) -> None:
        """Reduces the remaining gradients, and frees the unsharded weights, which an update would make stale."""
        for unit in self._units:
            unit.set_requires_gradient_sync(True)
            unit.reshard()
            _reduce_scatter_gradients(unit)
        if self._units:
            self._root.set_is_last_backward(True)
            self._root._get_fsdp_state()._root_post_backward_final_callback()


def _keep_gradients_in_fp32(unit: nn.Module, inputs: object) -> None:
    """Makes gradients accumulate in fp32. It runs after FSDP2's own hook, and so sees the gathered parameters."""
    for parameter in unit.parameters():
        if parameter.requires_grad:
            parameter.grad_dtype = torch.float32


def _reduce_scatter_gradients(unit: nn.Module) -> None:
    """Runs FSDP2's post-backward step for a unit, as `torch.distributed.pipelining` does too."""
    for group in fsdp_param_groups(unit):
        group.post_backward()


@dataclass(frozen=True)
class _ReduceScatterIn:
    """A reduce-scatter in `dtype`. With FSDP2's own `reduce_dtype`, gradients would also accumulate in that dtype."""

    dtype: torch.dtype

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any) -> None:
        received = output_tensor.to(self.dtype)
        reduce_scatter_single(received, input_tensor.to(self.dtype), op, group)
        output_tensor.copy_(received)
