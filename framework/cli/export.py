"""Writes a Hugging Face folder from a checkpoint of any layout. It starts no ranks."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from framework.checkpoints.files import TRAINER, Damaged
from framework.checkpoints.record import Record, checkpoints_at
from framework.components import checked
from framework.errors import UserError
from framework.model.pieces import Piece
from framework.model.source import ModelSource, find_model
from framework.settings import DType, ModelSettings, Positive
from framework.terminal import complain, console, printable

if TYPE_CHECKING:
    from framework.checkpoints.parts import Parts


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("horseshoe export", description=__doc__)
    parser.add_argument(
        "checkpoints",
        nargs="+",
        type=Path,
        metavar="CHECKPOINT",
        help="a checkpoint, or a run folder for its newest; and the cloud's part, if that lies elsewhere",
    )
    parser.add_argument("--to", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--dtype", default="float32", help="float32 (the default), bfloat16 or float16")
    parser.add_argument("--shard-gb", type=float, default=2.0, metavar="X", help="the size of a file; default: 2")
    options = parser.parse_args(arguments)
    dtype: str = checked(DType, options.dtype, "--dtype")
    shard_bytes = max(1, int(1e9 * checked(Positive, options.shard_gb, "--shard-gb")))
    if options.to.exists() and (not options.to.is_dir() or any(options.to.iterdir())):
        raise UserError(f"--to {options.to} exists already. Name a new or empty folder.")
    record, source, parts = _newest_whole([found for path in options.checkpoints for found in checkpoints_at(path)])

    from framework.checkpoints.parts import WEIGHT
    from framework.model.export import export

    weights = ((name, parts.read(name, piece, only=WEIGHT)[WEIGHT]) for name, piece in _wholes(source))
    model_files = {file.name: file.read_bytes() for file in (record.folder / "model").iterdir()}
    try:
        export(options.to.resolve(), source, model_files, weights, dtype, shard_bytes)
    except OSError as error:
        raise UserError(f"--to {options.to} cannot be written: {error}") from None
    console().print(printable(f"Step {record.step} is in {options.to}, in {dtype}."))
    return 0


def _newest_whole(folders: Sequence[Path]) -> tuple[Record, ModelSource, "Parts"]:
    from framework.checkpoints.parts import Parts

    leading = sorted(
        {folder for folder in folders if any(folder.glob(f"*/{TRAINER}"))}, key=lambda path: (path.parent, path.name)
    )
    if not leading:
        raise UserError("This is the cloud's part alone. Name the edge's too.")
    if len({folder.parent for folder in leading}) > 1:
        raise UserError(f"{leading[0].parent} and {leading[-1].parent} are of different runs. Name one.")
    for folder in reversed(leading):
        try:
            record = Record.read(folder)
            source = find_model(ModelSettings(str(record.folder / "model"), None))
            parts = Parts((f for f in folders if f.name == folder.name or f not in leading), record.content["stamp"])
            for name, piece in _wholes(source):
                parts.check(name, piece)
        except Damaged as error:
            complain(f"The checkpoint {folder} is passed over: {error}.", "Warning")
        else:
            return record, source, parts
    raise UserError("There is no whole checkpoint. If the cloud's part lies elsewhere, name that too.")


def _wholes(source: ModelSource) -> Iterator[tuple[str, Piece]]:
    for name in source.family.parameter_names(source.architecture):
        yield name, Piece.whole(source.architecture.shape(name))
