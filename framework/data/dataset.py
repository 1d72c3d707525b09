"""A run's training, validation and test splits, tokenized once into a cache."""

import datetime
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

from framework.config.settings import DataSettings, Rollouts
from framework.data.formats.counts import RecordCounts
from framework.data.rendering.chat_template import template_source
from framework.data.rendering.pseudonyms.files import load_pseudonymizer
from framework.data.rendering.pseudonyms.pseudonymizer import Pseudonymizer
from framework.data.rendering.renderer import Renderer
from framework.data.rendering.templates import choose_template
from framework.data.rendering.text_format import TextFormat
from framework.data.rendering.tokenization import SampleBuilder, too_long
from framework.data.samples import SampleGroup
from framework.data.sources.entries import PATH_KEYS
from framework.data.sources.files import File, Source, first_names
from framework.data.store.cache import cached
from framework.data.store.splits import SPLIT_NAMES, derive_splits, split_name
from framework.data.store.tokenized_samples import TokenizedSamples, write_samples
from framework.errors import UserError
from framework.layout.placement import Workload
from framework.model.hf.source import ModelSource
from framework.model.hf.tokenizer import Tokenizer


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
    file_warnings: Sequence[str]
    """Warnings about which files were chosen."""
    rollouts: Rollouts | None = None
    """Set if the samples are prompts."""

    @classmethod
    def empty(cls, text_format: TextFormat) -> "Dataset":
        """What callbacks see in a loop that brings its own samples."""
        return cls({}, {}, {}, "", "", text_format, ())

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
        if self.rollouts:  # Each becomes a group of answers, which are taken to be as long as they may be.
            prompt = float(tokens / samples)
            count, answer, *_ = self.rollouts
            return Workload(count * (prompt + answer), answer / (prompt + answer), shared_in_group=(count - 1) * prompt)
        return Workload(float(tokens / samples), float(supervised / tokens))

    @property
    def longest_sample(self) -> int:
        longest = max(int(samples.lengths.max()) for samples in self.splits.values())
        return longest + (self.rollouts.max_tokens if self.rollouts else 0)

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
        unused = (
            f"; columns not used: {', '.join(train.unused_columns)}"
            if train.unused_columns and not self.rollouts
            else ""
        )
        replaced = f"; pseudonyms replace {sum(train.replaced.values()):,} identifiers in the training files"
        noun = "pair" if self.has_pairs else "prompt" if self.rollouts else "sample"
        if sum(map(len, self.splits.values())) != 1:
            noun += "s"
        return [
            f"{counts} {noun}{replaced if self.pseudonymizer else ''}",
            f"{'; '.join(train.data_formats)}{unused}; chat template: {self.template}",
        ]

    def describe_files(self, most: int | None = 4) -> list[str]:
        """A line for each split, with its first files."""
        return [f"{split_name(split)}: {first_names(files, most)}" for split, files in self.files.items()]

    def warnings(self, with_locations: bool = False) -> list[str]:
        lines = list(self.file_warnings)
        if self.pseudonymizer and not any(any(each.replaced.values()) for each in self.record_counts.values()):
            lines.append("data.pseudonyms has found nothing to replace.")
        for split, counts in self.record_counts.items():
            of_all = f"of {counts.records:,} {split_name(split)} records"
            tallies = {reason: f"Dropped {count:,} {of_all}: {reason}." for reason, count in counts.dropped.items()}
            tallies |= {note: f"{count:,} {of_all}: {note}." for note, count in counts.notes.items()}
            lines += [warning for warning in counts.warnings if warning not in lines]
            for reason, line in tallies.items():
                number, place = counts.first_seen[reason]
                lines.append(f"{line} The first is {self.files[split][number]}{place}." if with_locations else line)
        for split, samples in self.splits.items():
            name = split_name(split)
            of_all = f"of {len(samples):,} {name} samples"
            if split == "train":
                if duplicates := samples.count_duplicates():
                    lines.append(f"{duplicates:,} {of_all} are duplicates of others, and are kept.")
            elif shared := samples.count_shared_with(self.splits["train"]):
                lines.append(f"{shared:,} {of_all} also occur in training, which makes the {name} loss look too good.")
        return lines


def choose_text_format(
    settings: DataSettings, tokenizer: Tokenizer, model: ModelSource, pseudonymizer: Pseudonymizer | None = None
) -> tuple[str, TextFormat]:
    """Gives the tokenizer its chat template. Returns the template's name, and how the run turns text into tokens."""
    pseudonymizer = pseudonymizer or load_pseudonymizer(settings.pseudonyms)
    template = choose_template(tokenizer, settings.template)
    writes_date = "strftime_now" in template_source(tokenizer)
    return template, TextFormat(
        template=tokenizer.chat_template,
        template_args=settings.template_args,
        template_date=(settings.template_date or datetime.date.today()) if writes_date else None,
        system=settings.system,
        parse_special_tokens=settings.parse_special_tokens,
        pseudonymizer=pseudonymizer,
        stop_tokens=tuple(model.stop_tokens),
    )


def load_dataset(
    settings: DataSettings,
    sources: Mapping[str, Sequence[Source]],
    tokenizer: Tokenizer,
    model: ModelSource,
    pseudonymizer: Pseudonymizer | None = None,
    as_pairs: bool = False,
    rollouts: Rollouts | None = None,
) -> Dataset:
    """Opens each split from the cache, first tokenizing those that are not in it.

    A `pseudonymizer` takes the place of the one that the settings describe. `as_pairs` keeps the rejected answers.
    """
    template, text_format = choose_text_format(settings, tokenizer, model, pseudonymizer)
    settings = settings.with_length_rule()
    max_length = settings.longest(model.architecture.max_sequence_length)
    key_inputs = [*_cache_key_inputs(settings, tokenizer, text_format), max_length, as_pairs, settings.fields]
    cache = Path(settings.cache_dir or platformdirs.user_cache_path("horseshoe") / "samples").expanduser()

    def fill(split: str, folder: Path) -> None:
        builder = SampleBuilder(Renderer(tokenizer, text_format, max_length), settings, as_pairs, rollouts)
        try:
            _tokenize(builder, sources[split], SPLIT_NAMES[split], folder)
        except UserError as error:
            if split == "train" or getattr(settings, PATH_KEYS[split]) != "auto":
                raise
            raise UserError(f"{error}\nTo run without this split, set data.{PATH_KEYS[split]}=null") from None

    tokenized = {}
    record_counts = {}
    contents = {split: [source.fingerprint() for source in each] for split, each in sources.items()}
    entries = {split: [source.entry for source in each] for split, each in sources.items()}
    for split in sources:
        entry_settings = [
            [each.number, each.max_samples, each.system, asdict(each.columns), each.filter, each.is_held_out]
            for each in entries[split]
        ]
        as_prompts = rollouts and [rollouts.needs_expected, list(map(str, sources[split]))]  # They name their file.
        key = _hash([key_inputs, contents[split], entry_settings, as_prompts])[:32]
        folder = cached(cache / key, functools.partial(fill, split))
        tokenized[split] = TokenizedSamples.open(folder)
        record_counts[split] = RecordCounts(**json.loads((folder / "counts.json").read_bytes()))
    if text_format.pseudonymizer and text_format.pseudonymizer.detector:
        text_format.pseudonymizer.detector.unload()
    file_warnings = [file.warning for file in sources["train"] if isinstance(file, File) and file.warning]
    return Dataset(
        splits=derive_splits(tokenized, entries, settings),
        record_counts=record_counts,
        files={split: list(map(str, each)) for split, each in sources.items()},
        files_fingerprint=_hash(contents["train"]),
        template=template,
        text_format=text_format,
        file_warnings=list(dict.fromkeys(file_warnings)),
        rollouts=rollouts,
    )


def _cache_key_inputs(settings: DataSettings, tokenizer: Tokenizer, text_format: TextFormat) -> list[Any]:
    """What determines the samples of every file, this package's own code included."""
    code = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py")))
    return [
        hashlib.sha256(code + tokenizer.backend_tokenizer.to_str().encode()).hexdigest(),
        [version("transformers"), tokenizer.chat_template, tokenizer.special_tokens_map, settings.template_args],
        [settings.too_long, settings.unrenderable, settings.encoding, settings.parse_special_tokens],
        [settings.max_samples, settings.min_score, str(text_format.template_date), text_format.stop_tokens],
        text_format.pseudonymizer.fingerprints if text_format.pseudonymizer else None,
    ]


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _tokenize(builder: SampleBuilder, sources: Sequence[Source], name: str, folder: Path) -> None:
    console = Console(stderr=True)
    columns = "{task.description}", BarColumn(), "{task.completed:,} records", TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(f"Tokenizing the {name} data", total=None)
        write_samples(folder, builder.samples(sources, lambda records: progress.update(task, completed=records)))
    counts = builder.counts
    limit = builder.max_length
    count = counts.dropped.get(too_long(limit))
    if count and builder.settings.too_long == "refuse":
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
