"""Finds what `horseshoe generate` answers from, and the settings that load it."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from framework.checkpoints import text_record
from framework.checkpoints.metadata import CheckpointMetadata, best_of, checkpoints_at, newest_first
from framework.config.composition import compose, resolve
from framework.config.settings import PseudonymSettings, flatten
from framework.data.rendering.pseudonyms.files import key_file, load_pseudonymizer, vault_file
from framework.errors import UserError
from framework.launch.stored_settings import StoredRun, over_stored
from framework.model.hf.repository import ADAPTER_CONFIG, CONFIG, Repository
from framework.runs.folder import RunFolder
from framework.runs.migration import upgraded
from framework.runs.paths import anchored
from framework.system.terminal import print_warning, short_path

_WITHHELD = re.compile("withheld-[0-9a-f]{6}")


@dataclass(frozen=True)
class GenerationSource:
    """A checkpoint, or else a Hugging Face model or adapter."""

    path: str
    checkpoint: CheckpointMetadata | None
    record: dict[str, Any]
    """The `text_record` of the run that made it. It is empty if that was no run of Horseshoe's."""

    @classmethod
    def find(cls, name: str, best: bool, revision: str | None, has_cloud: bool = False) -> "GenerationSource":
        """With `has_cloud`, a waiting cloud may have the other half of a checkpoint."""
        path = Path(name).expanduser()
        if path.is_dir() and not _is_model(path):
            return cls._from_checkpoints(path, best, has_cloud)
        if best:
            raise UserError(f"--best chooses among a run's checkpoints, and {name} is no run folder.")
        if not path.is_dir() and (name.startswith(("/", ".", "~")) or name.count("/") > 1 or path.exists()):
            raise UserError(f"{name} is no folder. Name a run, a checkpoint, a model or an adapter, or a Hub id.")
        run = RunFolder(path.resolve().parent)
        repository = Repository.locate(name, revision)
        run_config = run.config() if path.is_dir() and run.has_run else {}
        repository.fetch([text_record.FILE])
        if repository.has(text_record.FILE):
            return cls(name, None, text_record.with_texts(repository.read_json(text_record.FILE), run_config))
        if not run_config:
            return cls(name, None, {})
        return cls(name, None, text_record.text_record({"config": run_config, "revisions": run.revisions()}))

    @classmethod
    def _from_checkpoints(cls, path: Path, best: bool, has_cloud: bool) -> "GenerationSource":
        exports = [path / name for name in ("hf", "adapter") if _is_model(path / name)]
        use_export = f"Name its export, {shlex.quote(short_path(exports[0]))}" if exports else ""
        try:
            folders = checkpoints_at(path)
        except UserError as error:
            raise UserError(f"{error} {use_export}".strip()) from None
        if (found := best_of(folders)[0] if best else next(newest_first(folders), None)) is None:
            raise UserError(f"{path} has no complete checkpoint. {use_export}".strip())
        is_whole = any(any(each.glob("cloud/rank-*.json")) for each in folders if each.name == found.name)
        if found.folder.name == "edge" and not (is_whole or has_cloud):
            raise UserError(_only_the_edge(found, use_export))
        return cls(str(found.folder.parent if best else path), found, text_record.text_record(found.content))

    def config(self, given: DictConfig) -> dict[str, Any]:
        """The command's config, over the model and the text format of this source.

        The layout is the command's own, except that an edge starts from the run's, as its half has those layers.
        """
        data = upgraded(self.record).get("data", {})
        recorded = {key: value for key, value in data.items() if key in text_record.KEYS}
        stored = {"data": resolve(compose())["data"] | recorded}
        options = None
        if self.checkpoint:
            content = self.checkpoint.content
            trained_with = anchored(content["config"], content.get("working_folder"))
            options = content.get("options")
            stored |= {key: trained_with[key] for key in ("seed", "model", "peft")}
            if given.link.site == "edge" and self.checkpoint.folder.name == "edge":
                stored["parallelism"] = trained_with["parallelism"]
            stored["data"]["template"] = str(self.checkpoint.model_folder)
        config = resolve(over_stored(given, StoredRun(stored, options))[0])
        if self.checkpoint is None:
            config["model"] |= {"path": self.path, "architecture": None}
        config["trainer"] |= {"skip_train": True, "resume": self.path if self.checkpoint else None}
        return config | {"callbacks": {}}

    def check_texts(self, data: dict[str, Any]) -> None:
        """Refuses to go without a private text that the export withholds, and that is not on this machine."""
        if missing := [key for key, value in flatten(data, "data.").items() if _WITHHELD.search(str(value))]:
            keys = " ".join(f"{'+' if '.template_args.' in key else ''}{key}=..." for key in missing)
            raise UserError(
                f"{self.path} was trained with settings that are private, and that its export withholds. Add them: "
                f"{keys} (null goes without one). An export holds them if it is made with --data-text."
            )

    def check_pseudonyms(self, settings: PseudonymSettings) -> None:
        """The pseudonyms must have the key of the run, or the model would get stand-ins that it has never seen."""
        trained_with = self.record.get("data", {}).get("pseudonyms", {})
        was_used = any(map(trained_with.get, ("kinds", "names", "patterns")))
        pseudonymizer = load_pseudonymizer(settings, create_key=not was_used)
        recorded = self.record.get("pseudonyms")
        if pseudonymizer is None or not recorded or pseudonymizer.fingerprints == recorded:
            return
        if pseudonymizer.fingerprints["key"] != recorded["key"]:
            raise UserError(
                f"This model was trained on pseudonyms of another key than {key_file(settings)}. Name that key in "
                "data.pseudonyms.key_file."
            )
        if pseudonymizer.fingerprints["rules"] != recorded["rules"]:
            print_warning("The pseudonyms' kinds, names, patterns or models are not those of the model's training.")
        if pseudonymizer.detector and recorded.get("vault") not in (None, pseudonymizer.fingerprints["vault"]):
            print_warning(
                f"{vault_file(settings)} is not the vault of the model's training, so an answer may keep the stand-ins "
                "that the model has learned. Copy that vault there, or rebuild it: run `horseshoe data` on that data."
            )

    def version(self) -> list[Any]:
        """What changes if other weights come to lie at its path."""
        if self.checkpoint:
            return [self.checkpoint.content["stamp"]]
        weights = sorted(Path(self.path).expanduser().glob("*.safetensors"))
        return [(file.name, file.stat().st_mtime) for file in weights]


def _is_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (CONFIG, ADAPTER_CONFIG))


def _only_the_edge(checkpoint: CheckpointMetadata, use_export: str) -> str:
    edge = shlex.quote(short_path(checkpoint.folder.parent))
    run_id = checkpoint.content["run_id"]
    ways = [
        *([f"{use_export}."] if use_export else []),
        "Start that cloud, and add link.site=edge with the run's other link settings.",
        f"Copy the folder {checkpoint.name}/cloud from the cloud into {edge}. It is under the run's id, {run_id}, in "
        "the cloud's trainer.cloud_checkpoint_dir, or else in checkpoints/ in its run folder.",
        "Let the run finish with link.leave_shards=false, or train with callbacks.checkpoint.copy_cloud=true.",
    ]
    missing = f"{edge} is the edge's half of a checkpoint. It lacks the middle layers, which the cloud has saved."
    return f"{missing} There are these ways to the whole model:" + "".join(f"\n  {way}" for way in ways)
