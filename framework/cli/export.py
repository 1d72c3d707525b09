"""Writes a Hugging Face folder from a checkpoint of any layout. It starts no ranks."""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framework.checkpoints.files import TRAINER, CorruptCheckpoint
from framework.checkpoints.metadata import CheckpointMetadata, best_of, checkpoints_at, newest_first, warn_skipped
from framework.checkpoints.text_record import for_export
from framework.config.components import checked
from framework.config.references import from_environment
from framework.config.settings import DType, ModelSettings, Peft, Positive
from framework.errors import UserError
from framework.model.hf.families import TRANSFORMERS
from framework.model.hf.folders import is_empty
from framework.model.hf.source import BaseModel, ModelSource, find_model, fingerprint
from framework.model.spec.adaptation import Adaptation
from framework.model.spec.tensor_shard import TensorShard
from framework.system import disk
from framework.system.terminal import console, printable

if TYPE_CHECKING:
    from framework.checkpoints.shard_files import ShardReader
    from framework.model.hf.weights import InitialWeights


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("horseshoe export", description=__doc__)
    parser.add_argument(
        "checkpoints",
        nargs="+",
        type=Path,
        metavar="CHECKPOINT",
        help="a checkpoint, or a run folder for its newest; and the cloud's shards, if they lie elsewhere",
    )
    parser.add_argument("--to", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--best", action="store_true", help="the best checkpoint, by the metric that the run monitored")
    parser.add_argument("--adapter", action="store_true", help="write the adapters alone, for the peft library")
    parser.add_argument("--model", metavar="PATH", help="what the adapters are merged into, if that has moved")
    parser.add_argument("--family", metavar="CLASS", help="the run's model.family, if it had one")
    parser.add_argument("--data-text", action="store_true", help="include private texts, such as the system prompt")
    parser.add_argument("--dtype", default="float32", help="float32 (the default), bfloat16 or float16")
    parser.add_argument("--shard-gb", type=float, default=2.0, metavar="X", help="the size of a file; default: 2")
    options = parser.parse_args(arguments)
    dtype: str = checked(DType, options.dtype, "--dtype")
    shard_bytes = max(1, int(1e9 * checked(Positive, options.shard_gb, "--shard-gb")))
    if not is_empty(options.to):
        raise UserError(f"--to {options.to} exists already. Name a new or empty folder.")
    folders = [found for path in options.checkpoints for found in checkpoints_at(path)]
    which = ""
    if options.best:
        best, monitor = best_of(folders)
        folders = [folder for folder in folders if folder.name == best.name]
        which = f", the best by {monitor.metric} ({monitor.value(best.content['state']['metrics']):.4g}),"
    metadata, source, reader = _newest_complete(folders, options.family)

    from framework.checkpoints.shard_files import WEIGHT
    from framework.model.hf.adapter_export import export_adapter
    from framework.model.hf.export import export, merged

    if (options.adapter or options.model) and not source.param_index.has_adapters:
        raise UserError("This checkpoint has no adapters, so --adapter and --model do not apply.")
    weights = ((name, reader.read(name, shard, only=WEIGHT)[WEIGHT]) for name, shard in _unsharded(source))
    model_files = metadata.model_files() | for_export(metadata.content, options.data_text)
    with disk.writing(options.to, "Name another folder with --to.", UserError):
        if options.adapter:
            model = _settings(metadata, options.model)["model"]
            path = options.model or metadata.content["base_path"]
            base = BaseModel(path, None if options.model else metadata.model_revision, model["config_overrides"])
            if metadata.content["stored_adapter"]:  # It may hold frozen tensors, which the new one needs too.
                source = _initial_weights(metadata, options.model, options.family).source
                base = source.base
            export_adapter(options.to, source, model_files, dict(weights), dtype, base)
        elif source.param_index.has_adapters:
            whole = merged(source.param_index, _initial_weights(metadata, options.model, options.family), dict(weights))
            export(options.to, source, model_files, whole, dtype, shard_bytes)
        else:
            export(options.to, source, model_files, weights, dtype, shard_bytes)
    console().print(printable(f"Step {metadata.step}{which} is in {options.to}, in {dtype}."))
    return 0


def _newest_complete(
    folders: Sequence[Path], family: str | None
) -> tuple[CheckpointMetadata, ModelSource, "ShardReader"]:
    from framework.checkpoints.shard_files import ShardReader

    clouds = [folder for folder in folders if not any(folder.glob(f"*/{TRAINER}"))]
    for metadata in newest_first(folders):
        source = _source(metadata, family)
        same_step = [folder for folder in folders if folder.name == metadata.name]
        reader = ShardReader([*same_step, *clouds], metadata.content["stamp"])
        try:
            for name, shard in _unsharded(source):
                reader.check(name, shard)
        except CorruptCheckpoint as error:
            warn_skipped(metadata.folder.parent, error)
        else:
            return metadata, source, reader
    raise UserError("There is no complete checkpoint. If the cloud's shards lie elsewhere, name that too.")


def _source(metadata: CheckpointMetadata, family: str | None) -> ModelSource:
    from framework.model.hf.export import NO_FAMILY

    config = metadata.content["config"]
    if "model_type" not in json.loads((metadata.model_folder / "config.json").read_bytes()):
        raise UserError(f"This checkpoint cannot be exported: {NO_FAMILY}.")
    if (
        config["model"]["family"] not in (None, TRANSFORMERS) and not family
    ):  # No code is run because a checkpoint names it.
        raise UserError(
            f"This run had a model family of its own. If you trust it, add --family {config['model']['family']}"
        )
    family = family or config["model"]["family"]
    adaptation = checked(Adaptation, metadata.content["adaptation"], "adaptation")
    return replace(find_model(ModelSettings(str(metadata.model_folder), None, family=family)), adaptation=adaptation)


def _initial_weights(metadata: CheckpointMetadata, moved: str | None, family: str | None) -> "InitialWeights":
    from framework.model.hf.weights import InitialWeights

    config = _settings(metadata, moved)
    path = config["model"]["path"]
    architecture = None if path else config["model"]["architecture"] | {"layer_spec": None}
    try:
        given = {"path": path, "architecture": architecture, "family": family or config["model"]["family"]}
        given["revision"] = None if moved else metadata.model_revision
        base = find_model(
            checked(ModelSettings, config["model"] | given, "model"), checked(Peft, config["peft"], "peft")
        )
        files = base.weight_files()
    except UserError as error:
        raise UserError(f"The adapters' base model cannot be loaded; name it with --model. {error}") from None
    if files and fingerprint(files) != metadata.content["base"]:
        raise UserError(
            f"{path} has other weights than those that the adapters were trained on. Name them with --model."
        )
    return InitialWeights(base, files, config["seed"])


def _settings(metadata: CheckpointMetadata, moved: str | None) -> dict[str, Any]:
    """The run's model settings, with environment variables resolved. `moved` replaces `model.path`."""
    config = metadata.content["config"]
    if moved:
        config = config | {"model": config["model"] | {"path": moved}}
    return from_environment(config, "seed", "model", "peft")


def _unsharded(source: ModelSource) -> Iterator[tuple[str, TensorShard]]:
    for name in source.param_index.trained:
        yield name, TensorShard.full(source.param_index[name].shape)
