"""Shows a run's tokenized data and which tokens are supervised. It loads no weights."""

import itertools
import json
from collections.abc import Iterator, Sequence

import numpy as np
from rich.text import Text

from framework.cli.overrides import parser_with_overrides, settings_from
from framework.data.dataset import SPLIT_NAMES, load_dataset
from framework.data.samples import Sample, TokenizedSamples
from framework.data.sources import find_sources
from framework.errors import UserError
from framework.model.hf.source import find_model
from framework.model.hf.tokenizer import Tokenizer, load_tokenizer
from framework.system.terminal import console, print_warning, printable

_BINS, _BAR = 10, 40


def main(arguments: Sequence[str]) -> int:
    parser = parser_with_overrides("data", __doc__)
    parser.add_argument("--part", choices=SPLIT_NAMES, default="train", help="the split to show; default: train")
    parser.add_argument("--samples", type=int, metavar="N", help="how many to show; default: 3, or all with --json")
    parser.add_argument("--json", action="store_true", help="print each sample's token ids and mask, one a line")
    options = parser.parse_intermixed_args(arguments)
    if (options.samples or 0) < 0:
        parser.error("--samples cannot be negative")
    settings = settings_from(options)
    sources, model = find_sources(settings.data), find_model(settings.model)
    tokenizer = load_tokenizer(model)
    dataset = load_dataset(settings.data, sources, tokenizer, model.architecture.max_sequence_length)
    if (samples := dataset.splits.get(options.part)) is None:
        raise UserError(f"This run has no {SPLIT_NAMES[options.part]} data. Set data.{options.part}_path.")

    for warning in dataset.warnings():
        print_warning(warning, "Note")
    if options.json:
        for tokens, mask in itertools.islice(samples, options.samples):
            print(json.dumps({"input_ids": tokens.tolist(), "mask": mask.astype(int).tolist()}))
        return 0

    screen = console()
    for line in *dataset.describe(), "", *_length_histogram(samples):
        screen.print(printable(line))
    shown = itertools.islice(samples, 3 if options.samples is None else options.samples)
    for number, sample in enumerate(shown, start=1):
        screen.print(
            f"\nSample {number}: {len(sample.tokens):,} tokens, {sample.mask.sum():,} ⟦supervised⟧", style="bold"
        )
        screen.print(_highlighted(sample, tokenizer))
    return 0


def _length_histogram(samples: TokenizedSamples) -> Iterator[str]:
    lengths = samples.lengths
    yield (
        f"{lengths.sum():,} tokens, of which {samples.supervised_tokens:,} are supervised. A sample has "
        f"{lengths.min():,} to {lengths.max():,}, and the median is {np.median(lengths):,.0f}."
    )
    width = np.ptp(lengths) // _BINS + 1
    counts = np.bincount((lengths - lengths.min()) // width)
    for index, count in enumerate(counts):
        low, bar = lengths.min() + index * width, "█" * int(np.ceil(_BAR * count / counts.max()))
        yield f"{f'{low:,} to {low + width - 1:,}':>16}  {count:>7,}  {bar}"


def _highlighted(sample: Sample, tokenizer: Tokenizer) -> Text:
    """Decodes a sample with its supervised tokens in color, and in brackets for terminals without color."""
    text = Text()
    for supervised, run in itertools.groupby(zip(*sample, strict=True), key=lambda pair: pair[1]):
        words = printable(tokenizer.decode([int(token) for token, _ in run], clean_up_tokenization_spaces=False))
        text.append(f"⟦{words}⟧" if supervised else words, style="bold green" if supervised else "dim")
    return text
