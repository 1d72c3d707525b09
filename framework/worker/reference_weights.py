"""Puts the weights with which a run began in the place of the trained ones, for a forward pass."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from framework.distributed.sharded_parameters import ShardedParameters
from framework.model.hf.weights import InitialWeights
from framework.model.spec.tensor_shard import TensorShard
from framework.protocol.job import RankJob


class ReferenceWeights:
    """From its first use on, it keeps this rank's shards of the trainable parameters in host memory."""

    def __init__(self, job: RankJob, params: ShardedParameters, no_snapshot: AbstractContextManager) -> None:
        """`no_snapshot` keeps other threads from reading the weights while they are exchanged."""
        self._job = job
        self._params = params
        self._no_snapshot = no_snapshot
        self._set_aside: dict[str, Tensor] = {}
        self._is_in_use = False

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._set_aside = self._set_aside or self._read()
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def trained(self, name: str) -> Tensor:
        """The trained shard of a parameter, wherever it is now."""
        return self._set_aside[name] if self._is_in_use else self._params[name].master.detach()

    def _read(self) -> dict[str, Tensor]:
        initial = InitialWeights(self._job.source, self._job.weight_files, self._job.settings.seed)
        shards = {name: torch.empty(param.shard.shape) for name, param in self._params.trained.items()}
        for name, param in self._params.trained.items():
            param.shard.fill(shards[name], {TensorShard.full(param.spec.shape): initial(name)})
        return shards

    def _exchange(self) -> None:
        with self._no_snapshot:
            for name, param in self._params.trained.items():
                held = param.master.detach().to("cpu", copy=True)
                param.master.detach().copy_(self._set_aside[name])
                self._set_aside[name] = held
            self._is_in_use = not self._is_in_use
        self._params.data_parallel.invalidate()
