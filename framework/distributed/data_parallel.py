"""Data parallelism at ZeRO stages 0 to 3: puts a rank's parameters into buckets, and the buckets into units."""

import itertools
from collections import defaultdict

import torch
from torch import nn

from framework.distributed.buckets import Bucket, BucketOptions
from framework.distributed.groups import ProcessGroups
from framework.distributed.overlap import Reductions, Unit
from framework.distributed.precision import Precision
from framework.layout.weight_storage import WeightKind, weight_storage
from framework.model.nn.linears import ColumnLinear, PlainLinear, QueuedLinear, ReplicatedLinear, RowLinear
from framework.model.nn.rank_model import RankModel
from framework.model.nn.router import Router
from framework.model.nn.stage_layer import StageLayer
from framework.model.nn.vocab_embedding import VocabEmbedding
from framework.model.spec.blocks.experts import expert_of


class DataParallel:
    """Allocates a model's parameters, keeps its weights up to date with their shards, and sums its gradients.

    Each layer and each embedding is a unit. All other weights, such as the final norm, form one more unit.
    """

    def __init__(
        self, model: RankModel, groups: ProcessGroups, precision: Precision, zero_stage: int, device: torch.device
    ) -> None:
        self._model = model
        self._groups = groups
        self._zero_stage = zero_stage
        self._reductions = Reductions()
        hooked = [module for module in model.modules() if isinstance(module, StageLayer | VocabEmbedding)]
        unit_of = {inner: module for module in hooked for inner in module.modules()}
        owners = {name: (module, attribute) for name, module, attribute in model.owners()}
        shapes: dict[nn.Module, dict[BucketOptions, dict[str, torch.Size]]]
        shapes = {module: defaultdict(dict) for module in [model, *hooked]}
        self.communication_dtypes: dict[str, torch.dtype] = {}
        for name, (module, attribute) in owners.items():
            self.communication_dtypes[name] = precision.communication_dtype(model.classes_of(name, module))
            if model.param_index[name].learns == "balancing":  # Its sums are counts, which must be exact.
                self.communication_dtypes[name] = torch.float32
            unit = unit_of.get(module, model)
            shapes[unit][self._options(name, module, attribute, unit)][name] = module.get_parameter(attribute).shape

        self._units: dict[nn.Module, Unit] = {}
        for module, by_options in shapes.items():
            buckets = [Bucket(each, options, device) for options, each in by_options.items()]
            self._units[module] = Unit(buckets, model.runtime.queue, self._reductions)
        self.buckets = [bucket for unit in self._units.values() for bucket in unit.buckets]
        for bucket in self.buckets:
            for name, parameter in bucket.parameters.items():
                setattr(*owners[name], parameter)
        model.skip_frozen_gradients()
        for module in hooked:
            module.hooks = self._units[module]
        self._link_units()

    def _options(self, name: str, module: nn.Module, attribute: str, unit: nn.Module) -> BucketOptions:
        spec = self._model.param_index[name]
        of_experts = expert_of(name) is not None
        groups = self._groups.experts if of_experts else self._groups.dense
        kind = _weight_kind(module, attribute)
        storage = weight_storage(name, spec, kind, isinstance(unit, StageLayer), self._zero_stage, groups.shards.size())
        return BucketOptions(
            groups,
            of_experts,
            dtype=self._model.runtime.dtype if storage.in_compute_dtype else module.get_parameter(attribute).dtype,
            communication_dtype=self.communication_dtypes[name] if spec.learns else None,
            frees_weights=storage.frees_weights,
            frees_gradients=storage.frees_gradients,
        )

    def _link_units(self) -> None:
        for chunk in self._model.chunks.values():
            head = [chunk.output_layer] if chunk.stage_layers.has_head else []
            for earlier, later in itertools.pairwise([*chunk.decoder.layers, *head]):
                self._units[earlier].following = self._units[later]
                self._units[later].preceding = None if earlier.forward_only else self._units[earlier]

    def invalidate(self, frozen_too: bool = False) -> None:
        """Notes that the shards have changed, so that the next pass of each unit gathers its weights again."""
        for bucket in self.buckets:
            if frozen_too or bucket.shard_gradients:
                bucket.invalidate()
        self._model.runtime.copies.invalidate(frozen_too)

    def begin_round(self) -> None:
        self._units[self._model].gather()

    def begin_step(self, microbatches: int) -> None:
        """Zeroes the gradients, to which this number of microbatches will add."""
        if accumulators := [bucket.accumulator() for bucket in self.buckets if bucket.shard_gradients]:
            torch._foreach_zero_(accumulators)
        for unit in self._units.values():
            unit.passes_left = microbatches

    def finish_step(self) -> None:
        """Reduces the last gradients, and waits for all. Call it after the step's last action."""
        self._model.finish_gradients()
        for unit in self._units.values():
            unit.finish_step()
        self._reductions.finish()


def _weight_kind(module: nn.Module, attribute: str) -> WeightKind:
    if isinstance(module, VocabEmbedding):
        return WeightKind.VOCABULARY
    if not isinstance(module, QueuedLinear) or attribute != "weight":
        return WeightKind.OTHER
    if type(module) in (ColumnLinear, RowLinear, ReplicatedLinear, Router, PlainLinear):
        return WeightKind.FULL_PRECISION_LINEAR if module.keeps_precision else WeightKind.LINEAR
    return WeightKind.OTHER if module.keeps_precision else WeightKind.LINEAR_SUBCLASS
