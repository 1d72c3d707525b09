"""What one stage computes for each kind of action."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from framework.data.batches import IGNORED
from framework.model.chunk import Chunk
from framework.model.gradients import Work, finish
from framework.model.head import head_loss
from framework.schedules import Action, Kind


@dataclass(frozen=True)
class Round:
    """The microbatches of one step, or of one round of an evaluation."""

    step: int
    training: bool
    lengths: Sequence[Sequence[int]]
    data: Mapping[str, Tensor]
    """`tokens` and `targets`, on the CPU, with the microbatches end to end. The cloud has neither."""

    def of(self, name: str, microbatch: int) -> Tensor:
        start = sum(map(sum, self.lengths[:microbatch]))
        return self.data[name][start : start + sum(self.lengths[microbatch])]


@dataclass
class _Graph:
    """A forward pass that awaits its backward pass."""

    inputs: Tensor
    outputs: Tensor
    gradient: Tensor | None


class Stage:
    """Lives for one round."""

    def __init__(self, chunk: Chunk, round: Round, device: torch.device) -> None:
        self._chunk, self._round, self._device = chunk.train(round.training), round, device
        self._graphs: dict[int, _Graph] = {}
        self._deferred: dict[int, list[Work]] = {}
        self.loss = torch.zeros((), dtype=torch.float64, device=device)
        """Summed over the supervised tokens so far. It stays 0 without the head."""
        self._loss_scale = None
        if chunk.part.has_head and round.training:
            self._loss_scale = 1 / int((round.data["targets"] != IGNORED).sum())

    def play(self, action: Action, received: Tensor | None) -> Tensor | None:
        """Returns what the neighbouring stage is waiting for."""
        microbatch = action.microbatch
        match action.kind:
            case Kind.FORWARD:
                with torch.set_grad_enabled(self._round.training):
                    return self._forward(microbatch, received)
            case Kind.BACKWARD:
                return self._backward(microbatch, received)
            case Kind.INPUT_GRADIENT:
                with self._chunk.queue.deferring(self._deferred.setdefault(microbatch, [])):
                    return self._backward(microbatch, received)
            case Kind.WEIGHT_GRADIENT:
                finish(self._deferred.pop(microbatch))
                return None

    def _forward(self, microbatch: int, hidden: Tensor | None) -> Tensor:
        if hidden is None:
            inputs = self._round.of("tokens", microbatch).to(self._device)
        else:
            inputs = hidden.requires_grad_(self._round.training)
        outputs, gradient = self._chunk(inputs, self._round.lengths[microbatch]), None
        if self._chunk.part.has_head:
            targets = self._round.of("targets", microbatch)
            supervised = (targets != IGNORED).nonzero().flatten()
            outputs = outputs.index_select(0, supervised.to(self._device))
            weight = self._chunk.output_layer.weight
            loss, gradient = head_loss(outputs, weight, targets[supervised].to(self._device), self._loss_scale)
            self.loss += loss
        if self._round.training:
            self._graphs[microbatch] = _Graph(inputs, outputs, gradient)
        return outputs.detach()

    def _backward(self, microbatch: int, gradient: Tensor | None) -> Tensor | None:
        graph = self._graphs.pop(microbatch)
        graph.outputs.backward(graph.gradient if gradient is None else gradient)
        return graph.inputs.grad
