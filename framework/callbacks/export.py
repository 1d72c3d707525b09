from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from framework.settings import DType
from framework.terminal import short_path
from framework.trainer.callback import Callback

if TYPE_CHECKING:
    from framework.trainer.loop import Trainer


@dataclass
class Export(Callback):
    """Writes the trained model to hf/, with its tokenizer and the chat template that it was trained with."""

    dtype: DType
    in_sweeps: bool

    priority = -2  # The checkpoint comes first.

    def after_training(self, trainer: Trainer) -> None:
        from framework.model.export import export

        job = trainer.job
        if job.identity.sweep and not self.in_sweeps:
            return
        export(trainer.folder / "hf", job.ranks.source, job.model_files, trainer.engine.weights(), self.dtype)
        trainer.results["Model"] = short_path(trainer.folder / "hf")
