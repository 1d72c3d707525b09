"""Turns records into tokenized samples, and counts every record as used or dropped."""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from framework.config.settings import DataSettings
from framework.data.formats.comparisons import TWO_ANSWERS, is_two_answers
from framework.data.formats.detection import Layout, detect_layout, is_pair
from framework.data.formats.examples import instances, to_example
from framework.data.formats.filters import RecordFilter
from framework.data.formats.pretokenized import to_sample
from framework.data.formats.reading import read_records
from framework.data.formats.unused import remarks_on
from framework.data.rendering.counts import Location, RecordCounts, add_new
from framework.data.rendering.masks import Rendered, Renderer
from framework.data.rendering.pairs import NO_PAIRS, both_sides, side_by_side, to_pair
from framework.data.rendering.pseudonyms.counts import ReplacementCounts
from framework.data.samples import Sample
from framework.data.sources.columns import NeedsColumns, role_of
from framework.data.sources.files import Source
from framework.data.sources.records import BadRecord, Dropped, Unrenderable, UnsupportedContent
from framework.errors import UserError

_BATCH_CHARACTERS, _BATCH_RECORDS = 200_000, 2_000
_TRUNCATED = "truncated to"

_Outcome = Rendered | Sample | Dropped
"""What becomes of a record before tokenization: text, tokens that it had already, or the reason to drop it."""


@dataclass
class SampleBuilder:
    """Renders, tokenizes and truncates the records of one split, and keeps their `counts`."""

    renderer: Renderer
    settings: DataSettings
    vocab_size: int
    template_advice: str
    counts: RecordCounts = field(default_factory=RecordCounts)
    as_pairs: bool = False
    """Whether a preference record becomes a `SampleGroup`, and not just its chosen sample."""

    def __post_init__(self) -> None:
        self.max_length = self.renderer.max_length
        self._pseudonymizer = self.renderer.text_format.pseudonymizer
        self._replaced = ReplacementCounts(self._pseudonymizer.kinds if self._pseudonymizer else ())

    def samples(
        self, sources: Sequence[Source], on_progress: Callable[[int], None]
    ) -> Iterator[tuple[int, list[Sample]]]:
        """Yields each record's entry and samples. It reads no further than `max_samples` needs."""
        rooms = {
            source.entry.number: min(source.entry.max_samples or sys.maxsize, self.settings.max_samples or sys.maxsize)
            for source in sources
        }
        by_entry = itertools.groupby(sources, key=lambda source: source.entry.number)
        filters = {entry: RecordFilter(list(own), self.settings) for entry, own in by_entry}
        for number, source in enumerate(sources):
            outcomes = self._read(source, number, filters[entry := source.entry.number])
            while batch := _next_batch(outcomes, rooms[entry]):
                for groups in self._encode(batch):
                    for samples in groups:
                        if kept := samples[: rooms[entry]]:
                            rooms[entry] -= len(kept)
                            yield entry, kept
                    if not rooms[entry]:
                        break
                on_progress(self.counts.records)
        self.counts.replaced, self.counts.most_replaced = self._replaced.totals, self._replaced.most_frequent()

    def _read(self, source: Source, number: int, wanted: RecordFilter) -> Iterator[tuple[Location, _Outcome]]:
        layout, has_two_answers = None, set()
        for record in read_records(source, self.settings):
            try:
                layout = layout or self._detect_layout(source, record.fields, record.remark)
                try:
                    if record.dropped:
                        raise Dropped(record.dropped)
                    wanted.check(record.fields, layout)
                    picked = self._pick(source, record.fields, layout)
                except Dropped as reason:
                    yield (number, record.where), Dropped(str(reason))
                    continue
                has_two_answers.add(is_two_answers(picked))
                for values in instances(picked):
                    try:
                        render = self._render_pair if self.as_pairs else self._render
                        outcome: _Outcome = render(values, source.entry.system)
                    except Dropped as reason:
                        outcome = Dropped(str(reason))  # without the traceback, which holds the record
                    yield (number, record.where), outcome
            except BadRecord as error:
                advice = error.advice(source.entry.has_company) if isinstance(error, NeedsColumns) else error
                raise UserError(f"{record.where} {advice}") from None
        if layout is None:
            raise UserError(f"{source} holds no records.")
        if has_two_answers == {True}:
            raise UserError(f"{source} {TWO_ANSWERS}")

    def _pick(self, source: Source, fields: Mapping[str, Any], layout: Layout) -> dict[str, Any]:
        picked, unused = layout.pick(fields)
        rejected = [fields[name] for name in unused if role_of(name) == "rejected" and fields[name]]
        if rejected and "chosen" not in picked and is_pair(fields):  # A file may have preference records among others.
            picked, unused = self._detect_layout(source, fields, None).pick(fields)
        if picked.get("response") in rejected:
            raise Dropped("an answer that is also the rejected one")
        add_new(self.counts.unused_columns, unused)
        return picked

    def _detect_layout(self, source: Source, fields: Mapping[str, Any], remark: str | None) -> Layout:
        layout, remarks = detect_layout(fields, source.entry.columns), [remark] if remark else []
        rejected = [name for name in fields if role_of(name) == "rejected" and name not in layout.columns.values()]
        if self.as_pairs and "chosen" in layout.columns and not rejected and "rejected" not in layout.columns:
            raise BadRecord(NO_PAIRS)
        if rejected and not self.as_pairs and "chosen" in layout.columns:
            remarks.append(f"This is preference data. What {rejected[0]!r} holds is not learned.")
        remarks += remarks_on(layout.pick(fields)[1], fields, layout)
        if source.entry.system and layout.columns.keys() & {"text", "input_ids"}:
            remarks.append(f"The layout {layout} has no place for data.system.")
        add_new(self.counts.layouts, [str(layout)])
        add_new(self.counts.remarks, remarks)
        return layout

    def _render(self, values: Mapping[str, Any], system: str | None) -> Rendered | Sample:
        try:
            if "input_ids" in values:
                if self._pseudonymizer:
                    raise BadRecord("is tokenized already, so data.pseudonyms cannot treat it. Give the data as text")
                return to_sample(values, self.vocab_size)
            return self.renderer.render(to_example(values, system))
        except Unrenderable as part:
            if self.settings.unrenderable == "drop":
                raise Dropped(f"the template cannot render {part}") from None
            advice = "" if isinstance(part, UnsupportedContent) else f"{self.template_advice}, or "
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
                    samples, notes = list(itertools.islice(encoded, len(outcome.passages))), outcome.notes
                    is_document = outcome.passages[0].spans is None
                    add_new(self.counts.stop_tokens, sorted(outcome.stop_tokens))
                else:
                    samples, notes, is_document = [outcome], set(), bool(outcome.mask[1:].all())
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
        self.counts.truncated += any(note.startswith(_TRUNCATED) for note in notes)
        return groups

    def _fit(self, samples: list[Sample], notes: set[str]) -> list[Sample]:
        """Truncates or drops those of a conversation's samples that are too long."""
        limit, drops = self.max_length, self.settings.too_long == "drop"
        is_too_long = any(len(sample.tokens) > limit for sample in samples)
        if is_too_long and self.settings.too_long == "refuse":  # All of them are counted first.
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
    batch, size = [], 0
    for location, outcome in itertools.islice(outcomes, min(most, _BATCH_RECORDS)):
        batch.append((location, outcome))
        if isinstance(outcome, Rendered):
            size += sum(len(passage.text) for passage in outcome.passages)
        elif isinstance(outcome, Sample):
            size += len(outcome.tokens)
        if size >= _BATCH_CHARACTERS:
            break
    return batch
