"""Measures and scales a rank's gradients by logical tensor: a tensor of the Hugging Face model, such as `q_proj`."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from framework.distributed.sharded_parameters import ShardedParameter, ShardedParameters
from framework.model.ops.fused_weights import fuse
from framework.model.ops.statistics import Statistics, blocks
from framework.model.spec.parameter_index import LogicalTensor
from framework.system.devices import to_device


class LogicalGradients:
    """Cuts a rank's gradients into blocks of rows, each of one logical tensor, for multi-tensor kernels."""

    def __init__(
        self, params: ShardedParameters, tensors: Sequence[LogicalTensor], statistics: Statistics, device: torch.device
    ) -> None:
        self._statistics = statistics
        self._device = device
        numbers = defaultdict(list)
        for number, tensor in enumerate(tensors):
            numbers[tensor.parameter].append(number)
        self._blocks: defaultdict[int, list[Tensor]] = defaultdict(list)
        for name, param in params.trained.items():
            if name in numbers and param.gradient is not None and param.gradient.numel():
                owners, rows = _tensor_of_each_row(param, numbers[name]).unique_consecutive(return_counts=True)
                for number, part in zip(owners.tolist(), param.gradient.split(rows.tolist()), strict=True):
                    self._blocks[number] += blocks([part])
        self.counted = [number for number in self._blocks if params[tensors[number].parameter].counted]
        """The tensors of which this rank counts a shard in norms."""
        self._counted_blocks = [block for number in self.counted for block in self._blocks[number]]
        places = [place for place, number in enumerate(self.counted) for _ in self._blocks[number]]
        self._places = to_device(torch.tensor(places, dtype=torch.long), device)

    @torch.no_grad()
    def norms(self, norm_type: float) -> Tensor:
        """The norm of this rank's shard of each `counted` tensor, in float64 on the device."""
        totals = torch.zeros(len(self.counted), dtype=torch.float64, device=self._device)
        if not self.counted:
            return totals
        of_blocks = self._statistics.block_norms(self._counted_blocks, norm_type).double()
        if norm_type == math.inf:
            return totals.scatter_reduce_(0, self._places, of_blocks, "amax")
        return totals.index_add_(0, self._places, of_blocks**norm_type) ** (1 / norm_type)

    @torch.no_grad()
    def divide(self, divisors: Mapping[int, float]) -> None:
        """Divides the gradients of these tensors, and touches no others."""
        pairs = [(block, divisor) for number, divisor in divisors.items() for block in self._blocks.get(number, ())]
        if pairs:
            in_fp32 = torch.tensor([divisor for _, divisor in pairs], dtype=torch.float64).float()  # which may be inf
            torch._foreach_div_([block for block, _ in pairs], in_fp32.tolist())


def _tensor_of_each_row(param: ShardedParameter, numbers: Sequence[int]) -> Tensor:
    sizes = list(param.spec.projections.values()) if len(numbers) > 1 else param.spec.shape[:1]
    whole = fuse([torch.full((size,), number) for number, size in zip(numbers, sizes, strict=True)], param.spec.groups)
    return torch.cat([whole[start:stop] for start, stop in param.shard.axes[0]])
