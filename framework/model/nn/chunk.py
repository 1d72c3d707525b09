"""A model chunk: any range of layers, and maybe the embedding and the head."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from framework.model.nn.context_parallel import ContextParallel
from framework.model.nn.microbatch import Microbatch
from framework.model.nn.vocab_embedding import VocabEmbedding
from framework.model.ops.gradients import Deferred, Work
from framework.model.ops.kernels import Runtime
from framework.model.spec.architecture import Architecture, StageLayers, layer_of


@dataclass(frozen=True)
class ChunkOptions:
    """The device, process groups, precision and kernels that a rank builds its model chunks with."""

    device: torch.device
    tp: ProcessGroup
    alone: ProcessGroup
    """A group of this rank only, for the unused parallel dimensions: to Megatron, `None` means the world."""
    dtype: torch.dtype = torch.float32
    """The dtype of the weights and of the hidden states between layers."""
    sequence_parallel: bool = False
    recompute: bool = False
    runtime: Runtime = field(default_factory=Runtime)
    logit_rows: int = 512
    """The number of positions for which the output head holds logits at a time."""
    cp: ContextParallel = field(default_factory=ContextParallel)
    ep: ProcessGroup | None = None

    @classmethod
    def of_one_process(cls, device: torch.device) -> "ChunkOptions":
        """Needs no `torch.distributed`. The groups are stand-ins, with the two methods that building a model calls."""
        group: Any = SimpleNamespace(size=lambda: 1, rank=lambda: 0)
        return cls(device, group, group)


class Chunk(nn.Module):
    """The layers of one pipeline stage, with uninitialized weights. A subclass says whose layers they are."""

    decoder: Any
    output_layer: Any
    mtp: Any

    def __init__(self, architecture: Architecture, part: StageLayers, options: ChunkOptions) -> None:
        super().__init__()
        self.stage_layers = part
        self._architecture = architecture
        self._options = options
        self.deferred_lookups: Deferred | None = None
        """If it is a list, the embedding lookups' gradients are deferred into it until the end of the step."""
        self.embedding = nn.ModuleDict()

    def forward(self, inputs: Tensor, microbatch: Microbatch) -> Tensor:
        """Maps the token ids or hidden states of the microbatch's own tokens to hidden states, with a row for each.

        Both are replicated on every tensor-parallel rank, so the next stage may have another `tp`. A chunk with
        the head stops after the final norm, and the caller applies `output_layer`. In training, the states of
        each depth of multi-token prediction follow, as further rows.
        """
        raise NotImplementedError

    def owners(self) -> Iterator[tuple[str, nn.Module, str]]:
        """Yields each parameter's global name, module and attribute."""
        for path, module in self.named_modules():
            for attribute, _ in module.named_parameters(recurse=False):
                yield self._global_name(f"{path}.{attribute}"), module, attribute

    def _global_name(self, name: str) -> str:
        """Converts a parameter's name in this chunk, whose layers count from 0, to the model's."""
        layer = layer_of(name)
        if layer is None:
            return name
        return name.replace(f"layers.{layer}.", f"layers.{self.stage_layers.layers[layer]}.", 1)

    def _new_embedding(self, is_only_head: bool = False) -> VocabEmbedding:
        options = self._options
        return VocabEmbedding(self._architecture, options.tp, options.dtype, options.logit_rows, is_only_head)

    def _look_up(self, tokens: Tensor) -> Tensor:
        """This tensor-parallel rank's term of the tokens' embeddings."""
        table = self.embedding["word_embeddings"] if self.embedding else self.output_layer

        def submit(work: Work) -> None:
            if self.deferred_lookups is None:
                self._options.runtime.queue.submit(work)
            else:
                self.deferred_lookups.append(work)

        return table(tokens, submit=submit)

    def _for_head(self, hidden: Tensor) -> Tensor:
        """The head is linear, so its inputs are scaled in place of its far more numerous logits."""
        return times(hidden, 1 / self._architecture.logits_scaling)


def times(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor
