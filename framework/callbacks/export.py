from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from framework.settings import DType
from framework.system.terminal import short_path
from framework.trainer.callback import Callback

if TYPE_CHECKING:
    from framework.trainer.trainer import Trainer


@dataclass
class Export(Callback):
    """Writes the trained model to hf/ and any adapters to adapter/, each with the run's tokenizer and chat template."""

    dtype: DType
    in_sweeps: bool
    merged: bool

    priority = -2  # The checkpoint comes first.

    def after_training(self, trainer: Trainer) -> None:
        model = trainer.model
        if trainer.run.sweep and not self.in_sweeps:
            return
        if not model.is_exportable:
            from framework.model.hf.export import NO_FAMILY

            trainer.results["Model"] = f"not exported: {NO_FAMILY}"
            return
        if model.has_adapters:
            model.save_adapter(trainer.folder / "adapter", self.dtype)
            trainer.results["Adapter"] = short_path(trainer.folder / "adapter")
        if self.merged or not model.has_adapters:
            model.save_pretrained(trainer.folder / "hf", self.dtype)
            trainer.results["Model"] = short_path(trainer.folder / "hf")
