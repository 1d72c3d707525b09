from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from framework.config.settings import Count
from framework.worker.callback import RankView, WorkerCallback

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class LayerGradNorms(WorkerCallback):
    """Logs the gradient norm of each layer, and of the embedding, the final norm and the head, before clipping."""

    every: Count

    reduction = "norm"

    def after_backward(self, view: RankView) -> dict[str, Tensor]:
        import torch

        if view.step % self.every:
            return {}
        norms = defaultdict(list)
        for name, gradient in view.named_gradients():
            module = ".".join(name.removeprefix("decoder.").split(".")[:2]).removesuffix(".weight")
            norms[module].append(gradient.norm(dim=-1).flatten())  # On a CPU, one long sum would lose digits.
        return {module: torch.cat(rows).norm() for module, rows in norms.items()}
