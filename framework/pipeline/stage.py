"""What one stage computes for each kind of action."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from framework.data.batches import IGNORED
from framework.model.attention import Past
from framework.model.gradients import Deferred
from framework.model.rank_model import RankModel
from framework.optim.precision import Precision
from framework.schedules import Action, Kind


@dataclass(frozen=True)
class Round:
    """The microbatches of one step, or of one round of an evaluation."""

    step: int
    lengths: Sequence[Sequence[int]]
    data: Mapping[str, Tensor]
    """`tokens` and `targets`, on the CPU, with the microbatches end to end. The cloud has neither."""
    scale: float | None
    """What the summed loss is multiplied by for its gradient. An evaluation has none."""
    seed: int = 0
    first: int = 0
    """The number of its first microbatch, among those of all replicas."""
    past: Past | None = None
    """Only in generation, where the head chooses a token at each target's position."""

    @property
    def training(self) -> bool:
        return self.scale is not None

    def part(self, start: int, stop: int) -> "Round":
        """With these microbatches only."""
        first, last = (sum(map(sum, self.lengths[:end])) for end in (start, stop))
        data = {name: tensor[first:last] for name, tensor in self.data.items()}
        return replace(self, lengths=self.lengths[start:stop], data=data, first=self.first + start)


@dataclass
class _Graph:
    """A forward pass that awaits its backward pass."""

    inputs: Tensor
    outputs: Tensor
    gradient: Tensor | None


class Stage:
    """Lives for one round."""

    def __init__(self, model: RankModel, number: int, round: Round, precision: Precision, device: torch.device) -> None:
        self._model, self._number, self._round, self._precision, self._device = model, number, round, precision, device
        self._chunk = model.chunks[number].train(round.training)
        self._graphs: dict[int, _Graph] = {}
        self._deferred: dict[int, Deferred] = {}
        self.loss = torch.zeros((), dtype=torch.float64, device=device)
        """Summed over the supervised tokens so far. It stays 0 without the head."""
        self.chosen: list[int] = []

    def play(self, action: Action, received: Tensor | None) -> Tensor | None:
        """Returns what the neighbouring stage is waiting for."""
        microbatch, queue = action.microbatch, self._model.queue
        match action.kind:
            case Kind.FORWARD:
                with torch.set_grad_enabled(self._round.training), self._precision.autocast(self._device):
                    return self._forward(microbatch, received)
            case Kind.BACKWARD:
                return self._backward(microbatch, received)
            case Kind.INPUT_GRADIENT:
                with queue.deferring(self._deferred.setdefault(microbatch, [])):
                    return self._backward(microbatch, received)
            case Kind.WEIGHT_GRADIENT:
                queue.finish(self._deferred.pop(microbatch))
                return None

    def _forward(self, microbatch: int, hidden: Tensor | None) -> Tensor:
        round = self._round.part(microbatch, microbatch + 1)
        inputs = round.data["tokens"].to(self._device) if hidden is None else hidden.requires_grad_(round.training)
        seed = round.seed, round.step, round.first
        outputs, gradient = self._model(self._number, inputs, round.lengths[0], seed, round.past), None
        if self._chunk.part.has_head:
            supervised = (round.data["targets"] != IGNORED).nonzero().flatten()
            outputs = outputs.index_select(0, supervised.to(self._device))
            if round.past:
                self.chosen += self._chunk.output_layer(outputs).tolist()
                return outputs
            targets = round.data["targets"][supervised].to(self._device)
            loss, gradient = self._chunk.output_layer(outputs.detach(), targets, round.scale)
            self.loss += loss
        if round.training:
            self._graphs[microbatch] = _Graph(inputs, outputs, gradient)
        return outputs.detach()

    def _backward(self, microbatch: int, gradient: Tensor | None) -> Tensor | None:
        graph = self._graphs.pop(microbatch)
        graph.outputs.backward(graph.gradient if gradient is None else gradient)
        return graph.inputs.grad
