"""All the chunks that one rank holds, as one module."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, VocabParallelEmbedding
from torch import Tensor, nn

from framework.model.architecture import EMBEDDING, HEAD, Architecture, StageLayers
from framework.model.attention import Past
from framework.model.chunk import Chunk, ChunkOptions
from framework.model.gradients import Deferred, GradientQueue
from framework.model.layers import QueuedLinear
from framework.model.vocabulary import Table


class RankModel(nn.Module):
    """Its weights are on the meta device, so that they can be sharded before they take any memory."""

    def __init__(self, architecture: Architecture, parts: Mapping[int, StageLayers], options: ChunkOptions) -> None:
        """`parts` are this rank's stages, by their number."""
        super().__init__()
        self.queue, self._tied = GradientQueue(), architecture.share_embeddings_and_output_weights
        self.sequence_parallel = options.sequence_parallel
        with torch.device("meta"):
            self.chunks = {stage: Chunk(architecture, part, options, self.queue) for stage, part in parts.items()}
        self._modules.update({f"stage{stage}": chunk for stage, chunk in self.chunks.items()})
        self._embedding_rows: Deferred = []

        first, last = self.chunks[min(parts)], self.chunks[max(parts)]
        if self._tied and first.part.has_embedding and last.part.has_head:
            last.output_layer = table = first.embedding.word_embeddings
            # The head's gradients are summed first and the embedding's after them, so that it makes no
            # difference, not even in rounding, how a schedule interleaves the two stages.
            table.submit = lambda module, work: self._embedding_rows.append((module, work))

    def forward(
        self, stage: int, inputs: Tensor, lengths: Sequence[int], seed: tuple[int, ...], past: Past | None
    ) -> Tensor:
        return self.chunks[stage](inputs, lengths, seed, past)

    def owners(self) -> Iterator[tuple[str, nn.Module, str]]:
        """Each parameter's global name, its module, and its name there. A tied head goes by the embedding's name."""
        seen: set[nn.Module] = set()
        for chunk in self.chunks.values():
            for path, module in chunk.named_modules(seen):
                for attribute, _ in module.named_parameters(recurse=False):
                    name = chunk.global_name(f"{path}.{attribute}")
                    yield EMBEDDING if self._tied and name == HEAD else name, module, attribute

    def classes_of(self, name: str, module: nn.Module) -> list[type]:
        """What the module of the parameter `name` counts as, in the terms of torch and of Megatron."""
        if isinstance(module, Table):
            embedding, head = [nn.Embedding, VocabParallelEmbedding], [nn.Linear, ColumnParallelLinear]
            return [*embedding * (name == EMBEDDING), *head * (name == HEAD or self._tied)]
        return [type(module), *[nn.Linear] * isinstance(module, QueuedLinear)]

    def finish_gradients(self) -> None:
        """Call once the step's last action has been played."""
        self.queue.finish(self._embedding_rows)
