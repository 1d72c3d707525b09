"""Finds what `horseshoe generate` answers from, and configures a run that loads it."""

import copy
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.checkpoints.metadata import CheckpointMetadata, best_of, checkpoints_at, newest_first
from framework.components import checked
from framework.data.pseudonyms.files import key_file, load_pseudonymizer
from framework.data.pseudonyms.pseudonymizer import Pseudonymizer
from framework.errors import UserError
from framework.launch.config import compose, resolve
from framework.model.hf.repository import ADAPTER_CONFIG, CONFIG
from framework.runs.folder import RunFolder
from framework.settings import PseudonymSettings
from framework.system.terminal import print_warning, short_path


@dataclass(frozen=True)
class GenerationSource:
    """A checkpoint, or else a Hugging Face model or adapter."""

    path: str
    checkpoint: CheckpointMetadata | None
    trained_with: dict[str, Any]
    """The config of the run that made it, as far as that is known."""
    template_date: str | None = None
    """The day that its chat template wrote in that run."""

    @classmethod
    def find(cls, name: str, best: bool) -> "GenerationSource":
        path = Path(name).expanduser()
        if path.is_dir() and not _is_model(path):
            return cls._from_checkpoints(path, best)
        if best:
            raise UserError(f"--best chooses among a run's checkpoints, and {name} is no run folder.")
        if not path.is_dir() and (name.startswith(("/", ".", "~")) or name.count("/") > 1 or path.exists()):
            raise UserError(f"{name} is no folder. Name a run, a checkpoint, a model or an adapter, or a Hub id.")
        run = RunFolder(path.resolve().parent)
        if not (path.is_dir() and run.has_run):
            return cls(name, None, {})
        starts = run.starts()
        revisions = starts[-1]["revisions"] if starts else {}
        return cls(name, None, run.config(), revisions.get("template_date"))

    @classmethod
    def _from_checkpoints(cls, path: Path, best: bool) -> "GenerationSource":
        exports = [path / name for name in ("hf", "adapter") if _is_model(path / name)]
        use_export = f"Name its export, {shlex.quote(short_path(exports[0]))}" if exports else ""
        try:
            folders = checkpoints_at(path)
        except UserError as error:
            raise UserError(f"{error} {use_export}".strip()) from None
        if (found := best_of(folders)[0] if best else next(newest_first(folders), None)) is None:
            raise UserError(f"{path} has no complete checkpoint. {use_export}".strip())
        has_cloud = any(any(each.glob("cloud/rank-*.json")) for each in folders if each.name == found.name)
        if found.folder.name == "edge" and not has_cloud:
            raise UserError(_only_the_edge(found, use_export))
        date = found.content.get("revisions", {}).get("template_date")
        return cls(str(found.folder.parent if best else path), found, found.content["config"], date)

    def config(self, given: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
        """The config of a run with this model and the command line's layout, and with none of the training data."""
        config, saved = copy.deepcopy(given), self.trained_with
        config["trainer"] |= {"skip_train": True}
        if config["link"]["cloud_may_read"]:  # The run gets the prompts with their pseudonyms in place already.
            config["link"]["cloud_may_read"] = "text"
        arguments = saved.get("data", {}).get("template_args", {}) | config["data"]["template_args"]
        of_template = {key: config["data"].get(key) for key in ("template", "cache_dir")}
        of_template["template_date"] = config["data"].get("template_date") or self.template_date
        is_given = any(word.startswith("data.parse_special_tokens=") for word in overrides)
        parses = saved.get("data", {}).get("parse_special_tokens") and not is_given
        of_template["parse_special_tokens"] = bool(parses or config["data"].get("parse_special_tokens"))
        config["data"] = resolve(compose())["data"] | of_template | {"template_args": arguments}
        if self.checkpoint is None:
            return config | {"model": config["model"] | {"path": self.path, "architecture": None}}
        model = copy.deepcopy(saved["model"])
        if any(word.startswith("model.path=") for word in overrides):
            model |= {key: config["model"].get(key) for key in ("path", "revision")}
        model["family"] = config["model"].get("family")  # Code runs only if the command line names it.
        if model["architecture"]:
            model["architecture"] |= {"layer_spec": (config["model"]["architecture"] or {}).get("layer_spec")}
        config["trainer"]["resume"] = self.path
        config["data"]["template"] = str(self.checkpoint.model_folder / "chat_template.jinja")
        return config | {"model": model, "peft": saved["peft"], "seed": saved["seed"]}

    def version(self) -> list[Any]:
        """What changes if other weights come to lie at its path."""
        if self.checkpoint:
            return [self.checkpoint.content["stamp"]]
        weights = sorted(Path(self.path).expanduser().glob("*.safetensors"))
        return [(file.name, file.stat().st_mtime) for file in weights]

    @property
    def system(self) -> str | None:
        """The system prompt that the run gave the records that had none."""
        return self.trained_with.get("data", {}).get("system")

    def pseudonymizer(self, given: PseudonymSettings) -> Pseudonymizer | None:
        """That of the run, which must have its key. The command line may name files that have moved."""
        saved = self.trained_with.get("data", {}).get("pseudonyms", {})
        changed = {key: value for key, value in vars(given).items() if value}
        settings = checked(PseudonymSettings, saved | changed, "data.pseudonyms")
        was_used = any(saved.get(key) for key in ("kinds", "names", "patterns"))
        pseudonymizer = load_pseudonymizer(settings, create_key=not was_used)
        recorded = self.checkpoint.content.get("pseudonyms") if self.checkpoint else None
        if pseudonymizer and recorded and pseudonymizer.fingerprints != recorded:
            if pseudonymizer.fingerprints["key"] != recorded["key"]:
                raise UserError(
                    f"This checkpoint was trained on pseudonyms of another key than {key_file(settings)}. Name that "
                    "key in data.pseudonyms.key_file."
                )
            print_warning(
                "The pseudonyms' kinds, names or patterns are not those that the checkpoint was trained with."
            )
        return pseudonymizer


def _is_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (CONFIG, ADAPTER_CONFIG))


def _only_the_edge(checkpoint: CheckpointMetadata, use_export: str) -> str:
    edge, run_id = shlex.quote(short_path(checkpoint.folder.parent)), checkpoint.content["run_id"]
    ways = [use_export + "."] * bool(use_export) + [
        f"Copy the folder {checkpoint.name}/cloud from the cloud into {edge}. It is under the run's id, {run_id}, in "
        "the cloud's trainer.cloud_checkpoint_dir, or else in checkpoints/ in its run folder.",
        "Train with callbacks.checkpoint.copy_cloud=true, with which the edge keeps a copy.",
    ]
    missing = f"{edge} is the edge's half of a checkpoint. It lacks the middle layers, which the cloud has saved."
    return f"{missing} There are these ways to the whole model:" + "".join(f"\n  {way}" for way in ways)
