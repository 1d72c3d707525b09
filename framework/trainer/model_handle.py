"""What callbacks may know and ask of the model."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

from torch import Tensor

from framework.checkpoints.text_record import for_export
from framework.errors import UserError
from framework.model.hf.folders import claim_export_folder
from framework.runs.exports import list_export
from framework.runs.schemas import Exports
from framework.system import disk
from framework.trainer.checkpoint_manager import CheckpointManager
from framework.trainer.engine import Engine
from framework.trainer.job import Job


class ModelHandle:
    """The model that the ranks hold between them, as `trainer.model`."""

    def __init__(self, job: Job, engine: Engine, checkpoints: CheckpointManager) -> None:
        self._job = job
        self._engine = engine
        self._checkpoints = checkpoints
        self._source = job.ranks.source
        self.name = self._source.name
        self.max_tokens = self._source.architecture.max_sequence_length
        """The maximum sequence length."""
        self.parameter_names = list(self._source.param_index)
        self.has_adapters = self._source.param_index.has_adapters
        self.is_exportable = self._source.family is not None
        """Whether a Hugging Face family has its architecture."""
        self.has_replicas = any(map(job.ranks.placement.has_copies, self.parameter_names))
        """Whether any shard of a parameter is held by several ranks."""
        self.exports: Exports = {}
        """What has been saved in the run folder, so that a finished run can tell later if any of it is gone."""
        self.exported_step: int | None = None
        """That of the latest export, if it was from a checkpoint."""
        self.loaded_step: int | None = None
        """The step whose weights the ranks hold in place of those in this step's checkpoint, if they do."""

    def replica_hashes(self) -> list[tuple[str, dict[int, str]]]:
        """For each such shard: the name of its parameter, and the digest on each rank."""
        return self._engine.replica_hashes()

    def save_pretrained(
        self, folder: Path, dtype: str = "float32", step: int | None = None, data_text: bool = False
    ) -> None:
        """Writes a Hugging Face folder, with any adapters merged, and the run's tokenizer and chat template.

        With a `step`, the weights are those of its checkpoint. With `data_text`, it has the system prompt and the like.
        """
        from framework.model.hf.export import export, merged
        from framework.model.hf.weights import InitialWeights

        job = self._job
        source = self._source
        with contextlib.closing(self._weights(step)) as trained:
            weights: Iterator[tuple[str, Tensor]] = trained
            if self.has_adapters:
                frozen = InitialWeights(source, job.ranks.weight_files, job.settings.seed)
                weights = merged(source.param_index, frozen, dict(trained))
            self._export(Path(folder), lambda path: export(path, source, self._files(data_text), weights, dtype))

    def save_adapter(
        self, folder: Path, dtype: str = "float32", step: int | None = None, data_text: bool = False
    ) -> None:
        """Writes the adapters as a folder that the `peft` library loads."""
        from framework.model.hf.adapter_export import export_adapter

        source = self._source
        files = self._files(data_text)
        adapters = dict(self._weights(step))
        self._export(Path(folder), lambda path: export_adapter(path, source, files, adapters, dtype, source.base))

    def _files(self, data_text: bool) -> dict[str, bytes]:
        return self._job.model_files | for_export(self._job.terms, data_text)

    def _weights(self, step: int | None) -> Generator[tuple[str, Tensor], None, None]:
        if step is not None and (fault := self._checkpoints.fault(step)):
            raise UserError(f"Step {step} cannot be exported: {fault}.")
        self.exported_step = step
        return self._engine.gather_parameters(stored=step is not None)

    def _export(self, folder: Path, write: Callable[[Path], list[str]]) -> None:
        with disk.writing(folder, "Make room, and resume the run, which then exports again."):
            claim_export_folder(folder, self._job.folder.path)
            names = write(folder)
        self.exports |= list_export(self._job.folder.path, folder, names)
