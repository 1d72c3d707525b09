"""A run's training, validation and test splits, tokenized once into a cache."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn

from framework.config.settings import DataSettings
from framework.data.rendering.counts import RecordCounts
from framework.data.rendering.masks import Renderer
from framework.data.rendering.pseudonyms.files import load_pseudonymizer
from framework.data.rendering.pseudonyms.pseudonymizer import Pseudonymizer
from framework.data.rendering.templates import choose_template, knows_chatml
from framework.data.rendering.text_format import TextFormat
from framework.data.rendering.tokenization import SampleBuilder, too_long
from framework.data.samples import SampleGroup
from framework.data.sources.entries import PATH_KEYS
from framework.data.sources.files import File, Source
from framework.data.store.cache import cached
from framework.data.store.splits import SPLIT_NAMES, derive_splits, split_name
from framework.data.store.tokenized_samples import TokenizedSamples, write_samples
from framework.errors import UserError
from framework.layout.placement import Workload
from framework.model.hf.source import ModelSource
from framework.model.hf.tokenizer import Tokenizer

_FILES_LISTED = 4


@dataclass(frozen=True)
class Dataset:
    """A run's tokenized splits, with their record counts and the chat template that rendered them."""

    splits: Mapping[str, TokenizedSamples]
    """`train` and, where there are any, `val` and `test`, with their named parts such as `val/math`."""
    record_counts: Mapping[str, RecordCounts]
    """For each split that has files of its own."""
    files: Mapping[str, list[str]]
    """The files and Hub datasets of those splits."""
    files_fingerprint: str
    """A hash of the training files' content."""
    template: str
    text_format: TextFormat
    remarks: Sequence[str]
    """Warnings about which files were chosen."""

    @property
    def pseudonymizer(self) -> Pseudonymizer | None:
        """What has replaced the identifiers in the samples, and can restore them."""
        return self.text_format.pseudonymizer

    @property
    def workload(self) -> Workload:
        train = self.splits["train"]
        frequency = (train.weights / np.bincount(train.entries))[train.entries] if train.weights else 1
        samples, tokens, supervised = (
            np.sum(frequency * counts, dtype=float)
            for counts in (np.ones(len(train)), train.lengths, train.index["supervised"])
        )
        return Workload(float(tokens / samples), float(supervised / tokens))

    @property
    def has_pairs(self) -> bool:
        return isinstance(self.splits["train"][0], SampleGroup)

    @property
    def stop_tokens(self) -> list[int]:
        """The tokens with which the training data's turns end."""
        return self.record_counts["train"].stop_tokens

    def summary(self) -> dict[str, Any]:
        """The counts for `summary.json`: the training split's, with those of the other splits under their names."""
        splits: dict[str, dict[str, Any]] = {}
        for split, samples in self.splits.items():
            own = {"files": self.files[split], **self.record_counts[split].summary()} if split in self.files else {}
            splits[split] = {**own, "samples": len(samples), "duplicates": samples.count_duplicates()}
            if split != "train":
                splits[split]["also_in_training"] = samples.count_shared_with(self.splits["train"])
                splits[split]["prompt_in_training"] = samples.count_prompts_shared_with(self.splits["train"])
        return {**splits.pop("train"), **splits}

    def describe(self) -> list[str]:
        counts = ", ".join(f"{len(samples):,} {split_name(split)}" for split, samples in self.splits.items())
        train = self.record_counts["train"]
        unused = f"; columns not used: {', '.join(train.unused_columns)}" if train.unused_columns else ""
        replaced = f"; pseudonyms replace {sum(train.replaced.values()):,} identifiers in the training files"
        noun = "pair" if self.has_pairs else "sample"
        if sum(map(len, self.splits.values())) != 1:
            noun += "s"
        return [
            f"{counts} {noun}{replaced if self.pseudonymizer else ''}",
            f"{'; '.join(train.layouts)}{unused}; chat template: {self.template}",
        ]

    def describe_files(self, most: int | None = _FILES_LISTED) -> list[str]:
        """A line for each split, with its first files."""
        lines = []
        for split, files in self.files.items():
            hidden = len(files) - len(files[:most])
            more = f" and {hidden:,} more" if hidden else ""
            lines.append(f"{split_name(split)}: {', '.join(files[:most])}{more}")
        return lines

    def warnings(self, with_locations: bool = False) -> list[str]:
        lines = list(self.remarks)
        if self.pseudonymizer and not any(any(each.replaced.values()) for each in self.record_counts.values()):
            lines.append("data.pseudonyms has found nothing to replace.")
        for split, counts in self.record_counts.items():
            of_all = f"of {counts.records:,} {split_name(split)} records"
            tallies = {reason: f"Dropped {count:,} {of_all}: {reason}." for reason, count in counts.dropped.items()}
            tallies |= {note: f"{count:,} {of_all}: {note}." for note, count in counts.notes.items()}
            lines += [remark for remark in counts.remarks if remark not in lines]
            for reason, line in tallies.items():
                number, place = counts.first_seen[reason]
                lines.append(line + f" The first is {self.files[split][number]}{place}." * with_locations)
        for split, samples in self.splits.items():
            name, of_all = split_name(split), f"of {len(samples):,} {split_name(split)} samples"
            if split != "train" and (shared := samples.count_shared_with(self.splits["train"])):
                lines.append(f"{shared:,} {of_all} also occur in training, which flatters the {name} loss.")
            if split == "train" and (duplicates := samples.count_duplicates()):
                lines.append(f"{duplicates:,} {of_all} are duplicates of others, and are kept.")
        return lines


def load_dataset(
    settings: DataSettings,
    sources: Mapping[str, Sequence[Source]],
    tokenizer: Tokenizer,
    model: ModelSource,
    pseudonymizer: Pseudonymizer | None = None,
    as_pairs: bool = False,
) -> Dataset:
    """Opens each split from the cache, first tokenizing those that are not in it.

    A `pseudonymizer` takes the place of the one that the settings describe. `as_pairs` keeps the rejected answers.
    """
    pseudonymizer = pseudonymizer or load_pseudonymizer(settings.pseudonyms)
    template = choose_template(tokenizer, settings.template)
    text_format = TextFormat.of(settings, tokenizer, model.stop_tokens, pseudonymizer)
    settings = settings.with_length_rule()
    max_length = settings.longest(model.architecture.max_sequence_length)
    key_inputs = [*_cache_key_inputs(settings, tokenizer), max_length, str(text_format.template_date), as_pairs]
    key_inputs.append(text_format.stop_tokens)
    key_inputs.append(pseudonymizer.fingerprints if pseudonymizer else None)
    advice = f"data.template={'chatml' if knows_chatml(tokenizer) else 'plain'}, a template that can"
    if settings.template_args:
        advice += " (and remove data.template_args)"
    cache = Path(settings.cache_dir or platformdirs.user_cache_path("horseshoe") / "samples").expanduser()

    def fill(split: str, folder: Path) -> None:
        renderer = Renderer(tokenizer, text_format, max_length)
        counts = RecordCounts(remarks=renderer.remarks())
        builder = SampleBuilder(renderer, settings, len(tokenizer), advice, counts, as_pairs)
        try:
            _tokenize(builder, sources[split], SPLIT_NAMES[split], folder)
        except UserError as error:
            if split == "train" or getattr(settings, PATH_KEYS[split]) != "auto":
                raise
            raise UserError(f"{error}\nTo run without this split, set data.{PATH_KEYS[split]}=null") from None

    tokenized, record_counts = {}, {}
    contents = {split: [source.fingerprint() for source in each] for split, each in sources.items()}
    entries = {split: [source.entry for source in each] for split, each in sources.items()}
    for split in sources:
        reading = [
            [each.number, each.max_samples, each.system, asdict(each.columns), each.filter] for each in entries[split]
        ]
        reading.append([each.is_held_out for each in entries[split]])  # The filter asks less of those.
        folder = cached(cache / _hash([key_inputs, contents[split], reading])[:32], functools.partial(fill, split))
        tokenized[split] = TokenizedSamples.open(folder)
        record_counts[split] = RecordCounts(**json.loads((folder / "counts.json").read_bytes()))
    return Dataset(
        derive_splits(
            tokenized,
            {split: list({entry.number: entry for entry in each}.values()) for split, each in entries.items()},
            settings,
        ),
        record_counts,
        {split: list(map(str, each)) for split, each in sources.items()},
        _hash(contents["train"]),
        template,
        text_format,
        list(dict.fromkeys(file.remark for file in sources["train"] if isinstance(file, File) and file.remark)),
    )


def _cache_key_inputs(settings: DataSettings, tokenizer: Tokenizer) -> list[Any]:
    """What determines the samples of every file, this package's own code included."""
    code = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py")))
    return [
        hashlib.sha256(code + tokenizer.backend_tokenizer.to_str().encode()).hexdigest(),
        [version("transformers"), tokenizer.chat_template, tokenizer.special_tokens_map, settings.template_args],
        [settings.too_long, settings.unrenderable, settings.encoding, settings.parse_special_tokens],
        [settings.max_samples, settings.min_score],
    ]


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _tokenize(builder: SampleBuilder, sources: Sequence[Source], name: str, folder: Path) -> None:
    console = Console(stderr=True)
    columns = "{task.description}", BarColumn(), "{task.completed:,} records", TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(f"Tokenizing the {name} data", total=None)
        write_samples(folder, builder.samples(sources, lambda records: progress.update(task, completed=records)))
    counts, limit = builder.counts, builder.max_length
    if builder.settings.too_long == "refuse" and (count := counts.dropped.get(too_long(limit))):
        number, place = counts.first_seen[too_long(limit)]
        raise UserError(
            f"{count:,} of {counts.records:,} {name} records are {too_long(limit)}, which is the limit of "
            f"{'data.max_length' if builder.settings.max_length == limit else 'the model'}. The first is "
            f"{sources[number]}{place}. Choose a model with a longer context, or add one of:\n"
            f"  data.max_length={limit} data.too_long=drop      leaves them out\n"
            f"  data.max_length={limit} data.too_long=truncate  cuts off their ends, so those answers never stop"
        )
    if not counts.used:
        reasons = "; ".join(f"{count:,} with {reason}" for reason, count in counts.dropped.items())
        raise UserError(
            f"No {name} sample is left of the {counts.records:,} records of {sources[0]}: {reasons}. "
            "Check the file, data.columns, data.filter and data.max_length."
        )
    (folder / "counts.json").write_text(json.dumps(vars(counts)))
