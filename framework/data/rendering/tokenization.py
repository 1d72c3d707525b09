"""Turns records into tokenized samples, and counts every record as used or dropped."""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from framework.config.settings import DataSettings
from framework.data.formats.counts import Location, RecordCounts, add_new
from framework.data.formats.examples import to_example
from framework.data.formats.filters import RecordFilter
from framework.data.formats.pretokenized import to_sample
from framework.data.formats.reading import SourceReader
from framework.data.rendering.pairs import both_sides, side_by_side, to_pair
from framework.data.rendering.pseudonyms.counts import ReplacementCounts
from framework.data.rendering.renderer import Rendered, Renderer
from framework.data.rendering.templates import knows_chatml
from framework.data.samples import Sample
from framework.data.sources.files import Source
from framework.data.sources.records import BadRecord, Dropped, Unrenderable, UnsupportedContent
from framework.errors import UserError

_BATCH_CHARACTERS = 200_000
_BATCH_RECORDS = 2_000
_TRUNCATED = "truncated to"

_Outcome = Rendered | Sample | Dropped
"""What becomes of a record before tokenization: text, tokens that it had already, or the reason to drop it."""


@dataclass
class SampleBuilder:
    """Renders, tokenizes and truncates the records of one split, and keeps their `counts`."""

    renderer: Renderer
    settings: DataSettings
    as_pairs: bool
    """Whether a preference record becomes a `SampleGroup`, and not just its chosen sample."""

    def __post_init__(self) -> None:
        self.max_length = self.renderer.max_length
        self._vocab_size = len(self.renderer.tokenizer)
        self.counts = RecordCounts(warnings=self.renderer.warnings())
        self._pseudonymizer = self.renderer.text_format.pseudonymizer
        self._replaced = ReplacementCounts(self._pseudonymizer.kinds if self._pseudonymizer else ())

    def samples(
        self, sources: Sequence[Source], on_progress: Callable[[int], None]
    ) -> Iterator[tuple[int, list[Sample]]]:
        """Yields each record's samples, with the number of its entry. It reads no further than `max_samples` needs."""
        for entry, numbers in itertools.groupby(range(len(sources)), key=lambda number: sources[number].entry):
            outcomes = self._outcomes({number: sources[number] for number in numbers})
            wanted = min(entry.max_samples or sys.maxsize, self.settings.max_samples or sys.maxsize)
            while batch := _next_batch(outcomes, wanted):
                for groups in self._encode(batch):
                    for samples in groups:
                        if kept := samples[:wanted]:
                            wanted -= len(kept)
                            yield entry.number, kept
                    if not wanted:
                        break
                on_progress(self.counts.records)
        self.counts.replaced = self._replaced.totals
        self.counts.most_replaced = self._replaced.most_frequent()

    def _outcomes(self, sources: Mapping[int, Source]) -> Iterator[tuple[Location, _Outcome]]:
        """Reads and renders the records of one entry's sources, which are keyed by their number in the split."""
        record_filter = RecordFilter(list(sources.values()), self.settings.min_score)
        render = self._render_pair if self.as_pairs else self._render
        for number, source in sources.items():
            for where, values in SourceReader(source, record_filter, self.counts, self.as_pairs):
                try:
                    outcome = values if isinstance(values, Dropped) else render(values, source.entry.system)
                except Dropped as reason:
                    outcome = Dropped(str(reason))  # without the traceback, which holds the record
                except BadRecord as error:
                    raise UserError(f"{where} {error}") from None
                yield (number, where), outcome

    def _render(self, values: Mapping[str, Any], system: str | None) -> Rendered | Sample:
        try:
            if "input_ids" in values:
                if self._pseudonymizer:
                    raise BadRecord("is tokenized already, so data.pseudonyms cannot treat it. Give the data as text")
                return to_sample(values, self._vocab_size)
            return self.renderer.render(to_example(values, system))
        except Unrenderable as part:
            if self.settings.unrenderable == "drop":
                raise Dropped(f"the template cannot render {part}") from None
            template = "chatml" if knows_chatml(self.renderer.tokenizer) else "plain"
            removal = " (and remove data.template_args)" if self.settings.template_args else ""
            advice = "" if isinstance(part, UnsupportedContent) else f"data.template={template}{removal}, or "
            raise BadRecord(
                f"has {part}, which the chat template cannot render. Set {advice}data.unrenderable=drop to leave "
                "such records out."
            ) from None

    def _render_pair(self, values: Mapping[str, Any], system: str | None) -> Rendered:
        chosen, rejected = (self._render(side, system) for side in both_sides(values))
        assert isinstance(chosen, Rendered) and isinstance(rejected, Rendered)
        return side_by_side(chosen, rejected)

    def _encode(self, batch: Sequence[tuple[Location, _Outcome]]) -> Iterator[list[list[Sample]]]:
        """Yields the groups of samples of each record that is used."""
        encoded = iter(self.renderer.encode([outcome for _, outcome in batch if isinstance(outcome, Rendered)]))
        for location, outcome in batch:
            try:
                if isinstance(outcome, Dropped):
                    raise outcome
                if isinstance(outcome, Rendered):
                    samples = list(itertools.islice(encoded, len(outcome.passages)))
                    notes = outcome.notes
                    is_document = outcome.passages[0].spans is None
                    add_new(self.counts.stop_tokens, sorted(outcome.stop_tokens))
                else:
                    samples = [outcome]
                    notes = set()
                    is_document = bool(outcome.mask[1:].all())
                groups = self._groups(samples, is_document, notes)
            except Dropped as reason:
                self.counts.add_dropped(location, str(reason))
            else:
                self.counts.add_used(location, notes)
                self._replaced.add(outcome.replacements if isinstance(outcome, Rendered) else ())
                yield groups

    def _groups(self, samples: list[Sample], is_document: bool, notes: set[str]) -> list[list[Sample]]:
        """Fits a record's samples into `max_length`."""
        if self.as_pairs:
            groups: list[list[Sample]] = [[to_pair(self._fit(samples, notes), is_document, notes)]]
        else:
            groups = self._windows(samples[0]) if is_document else [self._fit(samples, notes)]
            if len(groups[0]) > 1:
                notes.add("split into several samples, as the template rewrites earlier turns")
        if any(note.startswith(_TRUNCATED) for note in notes):
            self.counts.truncated += 1
        return groups

    def _fit(self, samples: list[Sample], notes: set[str]) -> list[Sample]:
        """Truncates or drops those of a conversation's samples that are too long."""
        limit = self.max_length
        drops = self.settings.too_long == "drop"
        is_too_long = any(len(sample.tokens) > limit for sample in samples)
        if is_too_long and self.settings.too_long == "refuse":  # The error comes after all such records are counted.
            raise Dropped(too_long(limit))
        kept = [
            Sample(sample.tokens[:limit], sample.mask[:limit])
            for sample in samples
            if sample.mask[:limit].any() and not (drops and len(sample.tokens) > limit)
        ]
        if not kept and is_too_long and drops:
            raise Dropped(too_long(limit))
        if not kept:
            raise Dropped(f"no supervised token among the first {limit}" if is_too_long else "no supervised token")
        if is_too_long:
            notes.add(f"{_TRUNCATED} {limit} tokens")
        return kept

    def _windows(self, sample: Sample) -> list[list[Sample]]:
        """Cuts plain text into windows of `max_length` that overlap by one token, so each token is predicted once."""
        windows = []
        for start in range(0, len(sample.tokens) - 1, self.max_length - 1):
            tokens = sample.tokens[start : start + self.max_length]
            mask = sample.mask[start : start + self.max_length].copy()
            mask[0] = False
            windows.append([Sample(tokens, mask)])
        if not windows:
            raise Dropped("no supervised token")
        return windows


def too_long(limit: int) -> str:
    return f"longer than {limit} tokens"


def _next_batch(outcomes: Iterator[tuple[Location, _Outcome]], most: int) -> list[tuple[Location, _Outcome]]:
    batch = []
    size = 0
    for location, outcome in itertools.islice(outcomes, min(most, _BATCH_RECORDS)):
        batch.append((location, outcome))
        if isinstance(outcome, Rendered):
            size += sum(len(passage.text) for passage in outcome.passages)
        elif isinstance(outcome, Sample):
            size += len(outcome.tokens)
        if size >= _BATCH_CHARACTERS:
            break
    return batch
