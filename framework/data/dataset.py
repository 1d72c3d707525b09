"""A run's training, validation and test splits, tokenized once into a cache."""

import functools
import hashlib
import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock
from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn

from framework.data.masks import Renderer
from framework.data.samples import TokenizedSamples, write_samples
from framework.data.sources import Source
from framework.data.templates import choose_template, knows_chatml
from framework.data.tokenization import RecordCounts, SampleBuilder
from framework.errors import UserError
from framework.layout.placement import Workload
from framework.model.hf.tokenizer import Tokenizer
from framework.settings import DataSettings

SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}


@dataclass(frozen=True)
class Dataset:
    """A run's tokenized splits, with their record counts and the chat template that rendered them."""

    splits: Mapping[str, TokenizedSamples]
    """`train` and, where there are any, `val` and `test`."""
    record_counts: Mapping[str, RecordCounts]
    """For each split that has files of its own."""
    template: str
    template_text: str | dict[str, str]
    """The template as a tokenizer's `chat_template`, for the export."""

    @property
    def workload(self) -> Workload:
        train = self.splits["train"]
        return Workload(float(train.lengths.mean()), train.supervised_tokens / int(train.lengths.sum()))

    def summary(self) -> dict[str, Any]:
        """The counts for `summary.json`: the training split's, with those of the other splits under their names."""
        splits: dict[str, dict[str, Any]] = {}
        for split, samples in self.splits.items():
            counts = vars(self.record_counts[split]) if split in self.record_counts else {}
            splits[split] = {**counts, "samples": len(samples)}
            if split != "train":
                splits[split]["also_in_training"] = samples.count_shared_with(self.splits["train"])
        return {**splits.pop("train"), **splits}

    def describe(self) -> list[str]:
        counts = ", ".join(f"{len(samples):,} {SPLIT_NAMES[split]}" for split, samples in self.splits.items())
        train = self.record_counts["train"]
        unused = f"; columns not used: {', '.join(train.unused_columns)}" if train.unused_columns else ""
        return [f"{counts} samples", f"{'; '.join(train.layouts)}{unused}; chat template: {self.template}"]

    def warnings(self) -> list[str]:
        lines = []
        for split, counts in self.record_counts.items():
            lines += counts.remarks
            of_all = f"of {counts.records:,} {SPLIT_NAMES[split]} records"
            lines += [f"Dropped {count:,} {of_all}: {reason}." for reason, count in counts.dropped.items()]
            lines += [f"{count:,} {of_all}: {note}." for note, count in counts.notes.items()]
        for split, samples in self.splits.items():
            if split != "train" and (shared := samples.count_shared_with(self.splits["train"])):
                name, count = SPLIT_NAMES[split], f"{shared:,} of {len(samples):,}"
                lines.append(f"{count} {name} samples also occur in training, which flatters the {name} loss.")
        return lines


def load_dataset(
    settings: DataSettings, sources: Mapping[str, Sequence[Source]], tokenizer: Tokenizer, model_max_length: int
) -> Dataset:
    """Opens each split from the cache, first tokenizing those that are not in it."""
    template = choose_template(tokenizer, settings.template)
    max_length = min(settings.max_length, model_max_length)
    key_inputs = _cache_key_inputs(settings, tokenizer, max_length)
    advice = f"data.template={'chatml' if knows_chatml(tokenizer) else 'plain'}, a template that can"
    cache = Path(settings.cache_dir or platformdirs.user_cache_path("horseshoe") / "samples").expanduser()

    def fill(split: str, folder: Path) -> None:
        builder = SampleBuilder(Renderer(tokenizer, settings.template_args), settings, max_length, advice)
        _tokenize(builder, sources[split], SPLIT_NAMES[split], folder)

    splits, record_counts = {}, {}
    for split, files in sources.items():
        key = hashlib.sha256(json.dumps([key_inputs, [file.fingerprint() for file in files]]).encode()).hexdigest()
        folder = _cached(cache / key[:32], functools.partial(fill, split))
        splits[split] = TokenizedSamples.open(folder)
        record_counts[split] = RecordCounts(**json.loads((folder / "ledger.json").read_bytes()))
    if settings.val_fraction:
        splits = _hold_out(splits.pop("train"), settings.val_fraction) | splits
    return Dataset(splits, record_counts, template, tokenizer.chat_template)


def _cache_key_inputs(settings: DataSettings, tokenizer: Tokenizer, max_length: int) -> list[Any]:
    """Everything but the files that determines the samples, this package's own code included."""
    code = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return [
        hashlib.sha256(code + tokenizer.backend_tokenizer.to_str().encode()).hexdigest(),
        [tokenizer.chat_template, tokenizer.special_tokens_map, settings.template_args],
        [max_length, settings.too_long, settings.unrenderable, settings.encoding, vars(settings.columns)],
    ]


def _cached(folder: Path, fill: Callable[[Path], None]) -> Path:
    """Returns a cache folder, filling it if missing. One job fills it while the others wait; it appears atomically."""
    if folder.exists():
        return folder
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(mode=0o700)
                try:
                    fill(partial)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise UserError(
            f"The sample cache in {folder.parent} cannot be written: {error}. Set data.cache_dir."
        ) from None
    return folder


def _tokenize(builder: SampleBuilder, sources: Sequence[Source], name: str, folder: Path) -> None:
    console = Console(stderr=True)
    columns = "{task.description}", BarColumn(), "{task.completed:,} records", TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(f"Tokenizing the {name} data", total=None)
        write_samples(folder, builder.samples(sources, lambda records: progress.update(task, completed=records)))
    counts = builder.counts
    if not counts.used:
        reasons = "; ".join(f"{count:,} with {reason}" for reason, count in counts.dropped.items())
        raise UserError(
            f"No {name} sample is left of the {counts.records:,} records of {sources[0]}: {reasons}. "
            "Check the file, data.columns and data.max_length."
        )
    (folder / "ledger.json").write_text(json.dumps(vars(counts)))


def _hold_out(samples: TokenizedSamples, fraction: float) -> dict[str, TokenizedSamples]:
    """Splits off validation samples. The choice ignores the run's seed, so that runs of different seeds compare."""
    count = max(1, round(fraction * len(samples)))
    if count >= len(samples):
        raise UserError(f"data.val_fraction={fraction} leaves none of the {len(samples)} samples to train on.")
    held = np.zeros(len(samples), dtype=bool)
    held[np.random.default_rng(0).permutation(len(samples))[:count]] = True
    return {"train": samples.select(~held), "val": samples.select(held)}
