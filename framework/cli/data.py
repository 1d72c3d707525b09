"""Shows a run's tokenized data and which tokens are supervised. It loads no weights."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from rich.table import Table
from rich.text import Text

from framework.cli.overrides import parser_with_overrides, settings_from
from framework.data.dataset import Dataset, load_dataset
from framework.data.rendering.pseudonyms.vault import Replacement
from framework.data.samples import Prompt, Sample
from framework.data.sources.files import find_sources
from framework.data.store.splits import SPLIT_NAMES, split_name
from framework.data.store.tokenized_samples import TokenizedSamples
from framework.data.workload import describe_sharing, measure_sharing
from framework.errors import UserError
from framework.launch.checks.settings import checked_objective
from framework.model.hf.source import find_model
from framework.model.hf.tokenizer import Tokenizer, load_tokenizer
from framework.reports.tables import table
from framework.system.terminal import console, print_warning, printable

_BINS = 10
_BAR = 40
_SIDES = "chosen", "rejected"
_REPORTED = "records", "dropped", "truncated", "samples", "duplicates", "also_in_training", "prompt_in_training"


def main(arguments: Sequence[str]) -> int:
    parser = parser_with_overrides("data", __doc__)
    parser.add_argument("--part", default="train", help="the split to show: train (the default), val, test or val/NAME")
    parser.add_argument("--samples", type=int, metavar="N", help="how many to show; default: 3, or all with --json")
    parser.add_argument("--json", action="store_true", help="print each sample's token ids and mask, one a line")
    options = parser.parse_intermixed_args(arguments)
    if (options.samples or 0) < 0:
        parser.error("--samples cannot be negative")
    if (kind := options.part.partition("/")[0]) not in SPLIT_NAMES:
        parser.error("--part must be train, val, test, val/NAME or test/NAME")
    settings = settings_from(options)
    sources = find_sources(settings.data)
    model = find_model(settings.model, settings.peft)
    tokenizer = load_tokenizer(model)
    objective = checked_objective(settings, model)
    as_pairs = objective.takes_pairs
    dataset = load_dataset(settings.data, sources, tokenizer, model, as_pairs=as_pairs, rollouts=objective.rollouts)
    if (samples := dataset.splits.get(options.part)) is None:
        way_out = f"It has: {', '.join(dataset.splits)}" if kind in dataset.splits else f"Set data.{kind}_path"
        raise UserError(f"This run has no {split_name(options.part)} data. {way_out}.")

    for warning in dataset.warnings(with_locations=True):
        print_warning(warning, "Note")
    if options.json:
        for sample in itertools.islice(samples, options.samples):
            print(json.dumps(as_json(sample)))
        return 0

    screen = console()
    for line in *dataset.describe(), *dataset.describe_files(most=None), *_shares(dataset), "":
        screen.print(printable(line))
    screen.print(_report(dataset), "", sep="\n")
    if dataset.pseudonymizer:
        screen.print(_replacements(dataset), "", _most_replaced(dataset, kind), "", sep="\n")
    screen.print(*_length_histogram(samples), sep="\n")
    if options.part == "train":
        step = measure_sharing(dataset, settings, model.param_index).step(settings.trainer.batch_size)
        screen.print(f"\nShared prefixes: {describe_sharing(settings, model.param_index, step, microbatches=1)}.")
    shown = itertools.islice(samples, 3 if options.samples is None else options.samples)
    for number, sample in enumerate(shown, start=1):
        titles = [f"Pair {number}, {side}" for side in _SIDES] if as_pairs else [f"Sample {number}"]
        for title, sequence in zip(titles, sample.sequences, strict=True):
            _show(title, sequence, dataset, tokenizer)
    return 0


def as_json(sample: Sample) -> dict[str, Any]:
    """What `--json` prints of a sample or a pair."""
    sides = [{"input_ids": each.tokens.tolist(), "mask": each.mask.astype(int).tolist()} for each in sample.sequences]
    return sides[0] if len(sides) == 1 else dict(zip(_SIDES, sides, strict=True))


def _show(title: str, sample: Sample, dataset: Dataset, tokenizer: Tokenizer) -> None:
    screen = console()
    screen.print(f"\n{title}: {len(sample.tokens):,} tokens, {sample.mask.sum():,} ⟦supervised⟧", style="bold")
    found: list[Replacement] = []
    if dataset.pseudonymizer:
        dataset.pseudonymizer.restore(_decoded(sample.tokens, tokenizer), found)
    text = _highlighted(sample, tokenizer)
    if found:
        text.highlight_words([each.stand_in for each in found], "underline")
    screen.print(text)
    if isinstance(sample, Prompt) and sample.expected is not None:
        screen.print(printable(f"The data's answer: {sample.expected}"), style="green")
    for each in dict.fromkeys(found):
        screen.print(printable(f"  {each.kind}: {each.original} → {each.stand_in}"), style="cyan")


def _shares(dataset: Dataset) -> Iterator[str]:
    """Says how much of a weighted mixture each entry makes up, and how often that goes through its samples."""
    train = dataset.splits["train"]
    total = sum(train.weights)
    for number, (weight, size) in enumerate(zip(train.weights, np.bincount(train.entries), strict=False), start=1):
        share = weight / total
        passes = share * len(train) / size
        yield f"entry {number}: {share:.1%} of training, so {passes:.2f} passes over its {size:,} samples an epoch"


def _report(dataset: Dataset) -> Table:
    """A table of each split's counts of records and samples."""
    summary = dataset.summary()
    rows = []
    for split in dataset.splits:
        counts = summary if split == "train" else summary[split]
        counts = counts | ({"dropped": sum(counts["dropped"].values())} if "dropped" in counts else {})
        rows.append([split_name(split), *(f"{counts[key]:,}" if key in counts else "" for key in _REPORTED)])
    return table(["split", *(key.replace("_", " ") for key in _REPORTED)], rows)


def _replacements(dataset: Dataset) -> Table:
    """How many identifiers of each kind were replaced in each split that has files of its own."""
    counts = dataset.record_counts
    rows = ([split_name(split), *(f"{count:,}" for count in counts[split].replaced.values())] for split in counts)
    return table(["replaced in", *counts["train"].replaced], rows)


def _most_replaced(dataset: Dataset, split: str) -> Table:
    """A table of the most frequent replacements. It reveals a rule that matches too much, such as a common word."""
    counts = dataset.record_counts.get(split, dataset.record_counts["train"])
    rows = ([*texts, f"{count:,}"] for *texts, count in counts.most_replaced)
    return table(["most often", "original", "stand-in", "times"], rows)


def _length_histogram(samples: TokenizedSamples) -> Iterator[str]:
    lengths = samples.lengths
    yield (
        f"{lengths.sum():,} tokens, of which {samples.supervised_tokens:,} are supervised. A sample has "
        f"{lengths.min():,} to {lengths.max():,}, and the median is {np.median(lengths):,.0f}."
    )
    width = np.ptp(lengths) // _BINS + 1
    counts = np.bincount((lengths - lengths.min()) // width)
    for index, count in enumerate(counts):
        low = lengths.min() + index * width
        bar = "█" * int(np.ceil(_BAR * count / counts.max()))
        yield f"{f'{low:,} to {low + width - 1:,}':>16}  {count:>7,}  {bar}"


def _highlighted(sample: Sample, tokenizer: Tokenizer) -> Text:
    """Decodes a sample with its supervised tokens in color, and in brackets for terminals without color."""
    text = Text()
    for supervised, run in itertools.groupby(zip(sample.tokens, sample.mask, strict=True), key=lambda pair: pair[1]):
        words = printable(_decoded([token for token, _ in run], tokenizer))
        text.append(f"⟦{words}⟧" if supervised else words, style="bold green" if supervised else "dim")
    return text


def _decoded(tokens: Iterable[int], tokenizer: Tokenizer) -> str:
    return tokenizer.decode(list(map(int, tokens)), clean_up_tokenization_spaces=False)
