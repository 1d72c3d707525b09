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
        from framework.model.hf.export import NO_FAMILY, export, export_adapter, merged
        from framework.model.hf.weights import initializer

        job, source = trainer.job, trainer.job.ranks.source
        if job.identity.sweep and not self.in_sweeps:
            return
        if source.family is None:
            trainer.results["Model"] = f"not exported: {NO_FAMILY}"
            return
        weights = trainer.engine.weights()
        if source.param_index.is_frozen:
            export_adapter(trainer.folder / "adapter", source, job.model_files, adapters := dict(weights), self.dtype)
            trainer.results["Adapter"] = short_path(trainer.folder / "adapter")
            if not self.merged:
                return
            weights = merged(
                source.param_index, initializer(source, job.ranks.weight_files, job.settings.seed), adapters
            )
        export(trainer.folder / "hf", source, job.model_files, weights, self.dtype)
        trainer.results["Model"] = short_path(trainer.folder / "hf")
