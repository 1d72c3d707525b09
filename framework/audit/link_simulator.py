"""Computes the tensors that would cross the link in a run's first step, loading one stage or layer at a time."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from framework.data.samples import IGNORED
from framework.data.store.packing import Packed
from framework.link.codecs import Codec
from framework.link.noise import Noise
from framework.model.hf.weights import Initializer
from framework.model.nn.chunk import ChunkOptions
from framework.model.nn.microbatch import Microbatch
from framework.model.nn.rank_model import RankModel
from framework.model.spec.architecture import EMBEDDING, StageLayers
from framework.model.spec.parameter_index import ParameterIndex


@dataclass(frozen=True)
class LastCut:
    """What the cloud can know at the last cut, with a row for each position of all the microbatches."""

    guesses: Tensor
    """The next token, by the public last layers from the cloud's output."""
    expectations: Tensor
    """The mean row of the head under that prediction."""
    gradients: Tensor
    """The gradients of the cloud's output, as the cloud receives them."""


@dataclass(frozen=True)
class LinkSimulator:
    """Runs the model in one process, and passes the tensors at the cuts through the link's noise and codec."""

    param_index: ParameterIndex
    initial: Initializer
    codec: Codec
    noise: Noise
    device: torch.device

    def weight(self, name: str) -> Tensor:
        """Returns the initial embedding or head weight in fp32. A tied head is the embedding."""
        return self.initial(name if name in self.param_index else EMBEDDING).to(self.device, torch.float32)

    @torch.no_grad()
    def first_cut(self, microbatches: Sequence[Packed], layers: int) -> list[Tensor]:
        """Returns the hidden states that the cloud receives from an edge that holds the first `layers` layers."""
        edge = self._load(StageLayers(range(layers), has_embedding=True, has_head=False)).chunks[0]
        outputs = (edge(torch.from_numpy(p.tokens).to(self.device), Microbatch(p.forests[0])) for p in microbatches)
        return [self._round_trip(self.noise.add_to(hidden)) for hidden in outputs]

    def last_cut(self, microbatches: Sequence[Packed], received: Sequence[Tensor], first: int, last: int) -> LastCut:
        """Runs the rest of the model on `received`, the first cut, for an edge of `first` and `last` layers."""
        hidden = self._cloud_output(microbatches, received, first, last)
        edge = self._last_stage(last)
        rows = []
        head = edge.chunks[0].output_layer
        for output, packed in zip(hidden, microbatches, strict=True):
            inputs = self._round_trip(output).detach().requires_grad_()
            logits = head.logits(edge.chunks[0](inputs, Microbatch(packed.forests[0])))
            targets = torch.from_numpy(packed.targets).to(self.device)
            (gradient,) = torch.autograd.grad(F.cross_entropy(logits, targets, ignore_index=IGNORED), inputs)
            logits = logits.detach()
            gradient = self._round_trip(self.noise.add_to(gradient))
            rows.append((logits.argmax(dim=1), logits.softmax(dim=1) @ head.weight, gradient))
        return LastCut(*map(torch.cat, zip(*rows, strict=True)))

    @torch.no_grad()
    def loss(self, microbatches: Sequence[Packed], first: int, last: int) -> float:
        """The initial weights' mean loss per supervised token."""
        hidden = self._cloud_output(microbatches, self.first_cut(microbatches, first), first, last)
        edge = self._last_stage(last).chunks[0]
        total = 0.0
        for output, packed in zip(hidden, microbatches, strict=True):
            targets = torch.from_numpy(packed.targets).to(self.device)
            states = edge(self._round_trip(output), Microbatch(packed.forests[0]))[targets != IGNORED]
            logits = edge.output_layer.logits(states)
            total += F.cross_entropy(logits, targets[targets != IGNORED], reduction="sum").item()
        return total / sum(packed.supervised_tokens for packed in microbatches)

    @torch.no_grad()
    def _cloud_output(
        self, microbatches: Sequence[Packed], received: Sequence[Tensor], first: int, last: int
    ) -> list[Tensor]:
        hidden = list(received)
        for layer in range(first, self.param_index.architecture.num_layers - last):
            cloud = self._load(StageLayers(range(layer, layer + 1), False, False)).chunks[0]
            hidden = [cloud(inputs, Microbatch(p.forests[0])) for inputs, p in zip(hidden, microbatches, strict=True)]
        return hidden

    def _last_stage(self, layers: int) -> RankModel:
        total = self.param_index.architecture.num_layers
        return self._load(StageLayers(range(total - layers, total), has_embedding=False, has_head=True))

    def _round_trip(self, tensor: Tensor) -> Tensor:
        return self.codec.decode(self.codec.encode(tensor), torch.empty_like(tensor, device="meta")).float()

    def _load(self, stage: StageLayers) -> RankModel:
        group = dist.group.WORLD
        assert group is not None
        model = RankModel(self.param_index, {0: stage}, ChunkOptions(self.device, group, group))
        model.load(self.initial, self.device)
        return model.requires_grad_(False).eval()


@contextmanager
def single_rank_group() -> Iterator[None]:
    """Opens a process group of one rank, which Megatron needs. Its gloo listens on loopback only."""
    before = os.environ.copy()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    os.environ.clear()
    os.environ.update(before)
    try:
        yield
    finally:
        dist.destroy_process_group()
