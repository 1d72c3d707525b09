"""A rank's shards of the parameters, which are the optimizer's master weights, and their gradients."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from framework.distributed.data_parallel import DataParallel
from framework.distributed.groups import ProcessGroups
from framework.distributed.logical_matrices import LogicalMatrices
from framework.distributed.precision import Precision
from framework.distributed.site import Site
from framework.layout.placement import Placement
from framework.model.hf.weights import Initializer
from framework.model.nn.rank_model import RankModel
from framework.model.ops.nf4 import NF4Columns
from framework.model.spec.architecture import of_word_embedding
from framework.model.spec.parameter import COLUMNS, ROWS, ParameterSpec
from framework.model.spec.tensor_shard import TensorShard

_LOADING_THREADS = 8
"""The threads that load a GPU's weights. One would take a minute to read or draw 8B parameters."""


@dataclass(frozen=True)
class ShardedParameter:
    """One rank's shard of one parameter."""

    spec: ParameterSpec
    shard: TensorShard
    master: nn.Parameter
    """The optimizer's fp32 master weight. A frozen weight's is as the model holds it, which may be in NF4."""
    gradient: Tensor | None
    """Where each step leaves the master's gradient."""
    counted: bool
    """Whether this rank counts the shard in norms. Of all the ranks that hold it, just one does."""


class ShardedParameters(dict[str, ShardedParameter]):
    """A rank's parameter shards by global name. Creating it allocates the model's weights, uninitialized."""

    def __init__(
        self,
        model: RankModel,
        placement: Placement,
        site: Site,
        groups: ProcessGroups,
        precision: Precision,
        zero_stage: int,
    ) -> None:
        self._model = model
        self._groups = groups
        self._device = site.device
        self.data_parallel = DataParallel(model, groups, precision, zero_stage, site.device)
        buckets = {name: bucket for bucket in self.data_parallel.buckets for name in bucket.shards}
        for name, _, _ in model.owners():
            bucket = buckets[name]
            spec = placement.param_index[name]
            shard = placement.shard(name, site.rank)
            master = nn.Parameter(bucket.shards[name], requires_grad=bool(spec.learns))
            assert master.shape == shard.shape or spec.quantized, name
            if spec.learns and master.ndim == 2 and name.startswith(("decoder.layers.", "mtp.")):
                across = [bucket.options.groups.shards, *([] if spec.split is None else [groups.tp])]
                sharding = tuple(group for group in across if group.size() > 1)
                vars(master)["logical_matrices"] = LogicalMatrices(spec, shard, sharding, precision.dtype)
            counted = site.rank in placement.owners(name)
            self[name] = ShardedParameter(spec, shard, master, bucket.shard_gradients.get(name), counted)
        self.trained = {name: param for name, param in self.items() if param.spec.learns}

    def initialize(self, initial: Initializer, frozen_only: bool) -> None:
        def fill(name: str) -> None:
            param = self[name]
            whole = initial(name)
            if not param.spec.quantized:
                param.shard.fill(param.master.detach(), {TensorShard.full(param.spec.shape): whole})
            elif rows := [whole[start:stop] for start, stop in param.shard.axes[ROWS]]:
                columns = NF4Columns(*param.shard.axes[COLUMNS][0])
                param.master.detach().copy_(columns.quantize(torch.cat(rows).to(self._device)))

        names = [name for name in self if not (frozen_only and name in self.trained)]
        with ThreadPoolExecutor(_LOADING_THREADS) as threads:
            list((threads.map if self._device.type == "cuda" else map)(fill, names))
        self.data_parallel.invalidate(frozen_too=True)

    @torch.no_grad()
    def reduce_gradients(self) -> None:
        """Completes the sums over replicas, and sums over tensor-parallel duplicates and tied embeddings.

        Call it after the step's last action. It leaves the whole step's gradients on the master weights.
        """
        self.data_parallel.finish_step()
        for param in self.trained.values():
            param.master.grad = param.gradient
        if self._groups.tp.size() > 1:
            self._reduce_duplicates()
        if self._groups.tied.size() > 1:
            for name in filter(of_word_embedding, self.trained):
                dist.all_reduce(self[name].gradient, group=self._groups.tied)

    def _reduce_duplicates(self) -> None:
        """Gives all tensor-parallel ranks the same gradients for the weights that each of them has whole.

        A rank that has seen its own tokens or heads only has a term of the sum. Otherwise the first rank's gradient is
        taken, since two groups of replicas need not round a sum alike, and duplicates must not drift.
        """
        tp = self._groups.tp
        gradients = []
        for param in self.trained.values():
            if param.spec.split is None and param.gradient is not None:
                is_term = param.spec.learns == "backprop" and (self._model.sequence_parallel or param.spec.partial)
                gradients.append((param.gradient if is_term or tp.rank() == 0 else param.gradient.zero_()).view(-1))
        if gradients:
            flat = torch.cat(gradients)
            dist.all_reduce(flat, group=tp)
            torch._foreach_copy_(gradients, flat.split(list(map(len, gradients))))
