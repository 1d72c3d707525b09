from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from framework.data.masks import Renderer
from framework.model.tokenizer import load_tokenizer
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

    def after_training(self, trainer: Trainer) -> None:
        from framework.model.export import export

        job = trainer.job
        if job.folder.identity().sweep and not self.in_sweeps:
            return
        tokenizer = load_tokenizer(job.ranks.source, fetch=False)
        tokenizer.chat_template = job.dataset.template_text
        end_of_turn = Renderer(tokenizer, job.settings.data.template_args).end_of_turn()
        export(trainer.folder / "hf", job.ranks.source, tokenizer, trainer.engine.weights(), self.dtype, end_of_turn)
        trainer.results["Model"] = short_path(trainer.folder / "hf")
