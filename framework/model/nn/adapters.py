"""LoRA's low-rank pairs at work, and Oja's rule for those that learn without a backward pass."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from framework.model.nn.microbatch import Microbatch
from framework.model.ops.fused_weights import fuse
from framework.model.ops.gradients import gradient_of
from framework.model.ops.recomputation import Recomputation
from framework.model.spec.parameter_index import COLUMNS, ROWS, ParameterIndex
from framework.model.spec.peft import adapted_parts, adapter_names
from framework.model.spec.tensor_shard import TensorShard
from framework.system.devices import autocast


class Adapters:
    """The pairs of one linear layer: one for each of its weight's parts that is a target.

    Their matrices are parameters of that layer, so that FSDP2 gathers them with its weight.
    """

    microbatch: Microbatch

    def __init__(self, linear: nn.Module, name: str, param_index: ParameterIndex, tp: dist.ProcessGroup) -> None:
        base, self._scale, self._tp = param_index[name], param_index.adapter_scale, tp
        ranks = tp.size() if base.split == ROWS else 1
        self._split, self._groups = base.split, max(1, base.groups // ranks)
        self._rows = {part: rows // ranks for part, rows in base.parts.items()}
        self._attributes: dict[str, list[str]] = {}
        for part in adapted_parts(param_index, name):
            for matrix in adapter_names(name, part):
                shape, attribute = (
                    TensorShard.of(param_index[matrix], tp.rank(), tp.size()).shape,
                    matrix.rpartition(".")[2],
                )
                linear.register_parameter(attribute, nn.Parameter(linear.get_parameter("weight").new_empty(shape)))
                self._attributes.setdefault(part, []).append(attribute)
                self._is_local = param_index[matrix].learns == "locally"

    def add_to(self, outputs: Tensor, inputs: Tensor, recomputation: Recomputation, linear: nn.Module) -> None:
        """Two products serve all the pairs: the A's are stacked, and the B's are the blocks of one matrix."""
        pairs = {part: [getattr(linear, name) for name in names] for part, names in self._attributes.items()}
        down = torch.cat([a for a, _ in pairs.values()])
        blocks = torch.block_diag(*(b for _, b in pairs.values())).split([self._rows[part] for part in pairs])
        adapted = dict(zip(pairs, blocks, strict=True))
        adapted |= {part: down.new_zeros(rows, len(down)) for part, rows in self._rows.items() if part not in pairs}
        up = fuse([adapted[part] for part in self._rows], self._groups)
        low = _Down.apply(inputs, recomputation, down.to(inputs.dtype))
        outputs.addmm_(low, up.T.to(low.dtype), alpha=self._scale)
        if self._is_local and linear.training:
            with autocast(inputs.device, None):
                self._learn(inputs, low, list(pairs.values()))

    def _learn(self, inputs: Tensor, low: Tensor, pairs: list[list[Tensor]]) -> None:
        """Adds this microbatch's share of the step's direction to the matrices' `grad`."""
        mean_weights, tokens = self.microbatch.mean_weights(inputs.device), self.microbatch.tokens
        low = self._summed(low[:tokens].float(), COLUMNS)
        input_means = mean_weights @ inputs[:tokens].float()
        for (a, b), middle in zip(pairs, low.chunk(len(pairs), dim=1), strict=True):
            means, moments, up = mean_weights @ middle, middle.T @ middle / tokens, b.float()
            # B's outputs are never formed: their means and mean squares follow from those of its inputs.
            for_a = means.T @ input_means - a * moments.diagonal()[:, None]
            for_b = up @ means.T @ means - up * (up @ moments * up).sum(dim=1, keepdim=True)
            squares = for_a.square().sum(dim=0), self._summed(for_b.square().sum(dim=0), ROWS)
            for matrix, direction, square in zip((a, b), (for_a, for_b), squares, strict=True):
                unit = direction / square.sqrt().clamp(min=torch.finfo(square.dtype).tiny)
                gradient_of(matrix).add_(unit, alpha=self.microbatch.loss_weights.microbatch)

    def _summed(self, part: Tensor, axis: int) -> Tensor:
        """Over the tensor-parallel ranks, if they split the layer along this axis."""
        if self._split == axis and self._tp.size() > 1:
            dist.all_reduce(part, group=self._tp)
        return part


class _Down(torch.autograd.Function):
    """`F.linear`, which keeps the recipe of its inputs."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, recomputation: Recomputation, matrix: Tensor) -> Tensor:
        ctx.make = recomputation.make
        ctx.save_for_backward(matrix, *recomputation.saved_inputs)
        return F.linear(inputs, matrix)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
        matrix, *saved_inputs = ctx.saved_tensors
        return gradient @ matrix, None, gradient.T @ ctx.make(*saved_inputs)
