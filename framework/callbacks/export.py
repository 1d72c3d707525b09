from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from framework.callbacks.best_so_far import BestSoFar
from framework.config.settings import DType
from framework.errors import UserError
from framework.model.hf.folders import claim_export_folder
from framework.reports.sweep_exports import is_best_so_far
from framework.system import disk
from framework.system.terminal import print_warning, short_path
from framework.trainer.callback import Callback

if TYPE_CHECKING:
    from framework.trainer.trainer import Trainer


@dataclass
class Export(Callback):
    """Writes the trained model to hf/ and any adapters to adapter/, each with the run's tokenizer and chat template.

    It then says which step that is, and whether another was better by the metric that the checkpoints monitor.
    """

    dtype: DType
    in_sweeps: bool
    merged: bool
    best: bool = False
    data_text: bool = False
    _best: BestSoFar = field(default_factory=BestSoFar, init=False)

    priority = -2  # The checkpoint comes first.

    def before_training(self, trainer: Trainer) -> None:
        if self.best and not trainer.checkpoints.saves_best:
            raise UserError(
                "callbacks.export.best=true needs the best step's checkpoint. Add checkpoint to callbacks, with "
                "keep_best=true and, in a sweep, in_sweeps=true."
            )
        for name in "hf", "adapter":  # Either may be a link to another folder.
            with disk.writing(trainer.folder / name, "Fix the link.", UserError):
                claim_export_folder(trainer.folder / name, trainer.folder)
        self._best.begin(trainer.checkpoints.monitor, trainer)

    def after_step(self, trainer: Trainer) -> None:
        self._best.observe(trainer)

    def after_training(self, trainer: Trainer) -> None:
        model = trainer.model
        self._best.observe(trainer)
        step = self._chosen_step(trainer)
        if trainer.run.sweep and not self.in_sweeps and not is_best_so_far(trainer.folder, trainer.metrics, step):
            return
        if not model.is_exportable:
            from framework.model.hf.export import NO_FAMILY

            trainer.results["Model"] = f"not exported: {NO_FAMILY}"
            return
        if model.loaded_step is not None and not self.best:
            step = model.loaded_step
        earlier = None if step == trainer.step and model.loaded_step is None else step
        if model.has_adapters:
            model.save_adapter(trainer.folder / "adapter", self.dtype, earlier, self.data_text)
            trainer.results["Adapter"] = short_path(trainer.folder / "adapter")
        if self.merged or not model.has_adapters:
            model.save_pretrained(trainer.folder / "hf", self.dtype, earlier, self.data_text)
            trainer.results["Model"] = short_path(trainer.folder / "hf")
        trainer.results["Exported"] = f"step {step:,}{self._verdict(trainer, step)}"

    def state_dict(self) -> dict[str, Any]:
        return self._best.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best.load_state_dict(state)

    def _chosen_step(self, trainer: Trainer) -> int:
        best = trainer.checkpoints.best_step() if self.best else None
        if best is None or best == trainer.step:
            return trainer.step
        if fault := trainer.checkpoints.fault(best):
            print_warning(f"The best checkpoint cannot be read, so the last step is exported: {fault}.")
            return trainer.step
        return best

    def _verdict(self, trainer: Trainer, step: int) -> str:
        """Says whether the exported step is the best, or else which is."""
        best = self._best
        monitor = best.monitor
        value = monitor.value(trainer.metrics if step == trainer.step else trainer.checkpoints.metrics(step))
        if best.step is None or best.value is None or not trainer.step:
            return ""
        if value is not None and not monitor.beats(best.value, value):
            return f", the best by {monitor.metric} ({value:.4g})"
        against = "" if value is None else f" against {value:.4g}"
        winner = f"Step {best.step:,}" if best.step else "The starting model"
        verdict = f". {winner} was better, with {monitor.metric} {best.value:.4g}{against}"
        if best.step != trainer.checkpoints.best_step() or not trainer.checkpoints.newest():
            return verdict
        return f"{verdict}: horseshoe export {shlex.quote(short_path(trainer.folder))} --best --to DIR"
