"""All the chunks that one rank holds, as one module."""

from collections.abc import Mapping

import torch
from torch import nn
from torch.distributed import ProcessGroup

from framework.model.architecture import EMBEDDING, HEAD, Architecture, StageLayers
from framework.model.chunk import Chunk
from framework.model.gradients import Work, finish
from framework.model.weights import Initializer


class RankModel(nn.Module):
    def __init__(
        self,
        architecture: Architecture,
        parts: Mapping[int, StageLayers],
        initial: Initializer,
        alone: ProcessGroup,
        device: torch.device,
    ) -> None:
        """`parts` are this rank's stages, by their number."""
        super().__init__()
        self.chunks = {stage: Chunk(architecture, part, alone) for stage, part in parts.items()}
        self._modules.update({f"stage{stage}": chunk for stage, chunk in self.chunks.items()})
        self._embedding_rows: list[Work] = []

        tied = architecture.share_embeddings_and_output_weights
        first, last = self.chunks[min(parts)], self.chunks[max(parts)]
        if tied and first.part.has_embedding and last.part.has_head:
            last.output_layer.weight = first.embedding.word_embeddings.weight
            # The head's gradients are summed first and the embedding's after them, so that it makes no
            # difference, not even in rounding, how a schedule interleaves the two stages.
            first.submit_embedding_gradient = self._embedding_rows.append

        self.weights: dict[str, nn.Parameter] = {}
        """By global name. A tied head goes by the embedding's name, even where it is a copy."""
        for chunk in self.chunks.values():
            for name, parameter in chunk.named_parameters():
                self.weights[EMBEDDING if tied and name == HEAD else chunk.global_name(name)] = parameter
        self.copies = {EMBEDDING} if tied and last.part.has_head and not first.part.has_embedding else set()
        """The weights that another rank holds too, and counts."""

        self.to(device)
        with torch.no_grad():
            for name, parameter in self.weights.items():
                parameter.copy_(initial(name, parameter.shape))

    def finish_gradients(self) -> None:
        """Call once the step's last action has been played."""
        finish(self._embedding_rows)
