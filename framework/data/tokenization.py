"""Turns records into tokenized samples, and counts every record as used or dropped."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from framework.data.columns import NeedsColumns, role_of
from framework.data.counts import Location, RecordCounts, add_new
from framework.data.examples import instances, to_example
from framework.data.feedback import Feedback
from framework.data.layouts import Layout, detect_layout, find_column
from framework.data.masks import Rendered, Renderer
from framework.data.pairs import NO_PAIRS, both_sides, side_by_side, to_pair
from framework.data.pretokenized import to_sample
from framework.data.pseudonyms.counts import ReplacementCounts
from framework.data.records import BadRecord, Dropped, Record, Unrenderable, UnsupportedContent
from framework.data.samples import Sample, SampleGroup
from framework.data.sources import Source
from framework.data.unused import remarks_on
from framework.data.verdicts import kind_of
from framework.errors import UserError
from framework.settings import DataSettings

_BATCH_CHARACTERS, _BATCH_RECORDS = 200_000, 2_000
_SURVEYED_RECORDS = 200
_TRUNCATED = "truncated to"

_Outcome = Rendered | Sample | Dropped
"""What becomes of a record before tokenization: text, tokens that it had already, or the reason to drop it."""


@dataclass
class SampleBuilder:
    """Renders, tokenizes and truncates the records of one split, and keeps their `counts`."""

    renderer: Renderer
    settings: DataSettings
    max_length: int
    vocab_size: int
    template_advice: str
    counts: RecordCounts = field(default_factory=RecordCounts)
    as_pairs: bool = False
    """Whether a preference record becomes a `Pair`, and not just its chosen sample."""

    def __post_init__(self) -> None:
        self._pseudonymizer = self.renderer.text_format.pseudonymizer
        self._replaced = ReplacementCounts(self._pseudonymizer.kinds if self._pseudonymizer else ())

    def samples(self, sources: Sequence[Source], on_progress: Callable[[int], None]) -> Iterator[SampleGroup]:
        """Yields each entry's samples, and reads no further than its `max_samples` needs."""
        rooms = {
            source.entry.number: min(source.entry.max_samples or sys.maxsize, self.settings.max_samples or sys.maxsize)
            for source in sources
        }
        for number, source in enumerate(sources):
            if not rooms[entry := source.entry.number]:
                continue
            feedback = Feedback(source.entry.columns.score, self.settings.min_score)
            outcomes = self._read(source, number, feedback)
            while batch := _next_batch(outcomes, rooms[entry]):
                for groups in self._encode(batch):
                    for samples in groups:
                        if kept := samples[: rooms[entry]]:
                            rooms[entry] -= len(kept)
                            yield SampleGroup(entry, kept)
                    if not rooms[entry]:
                        break
                on_progress(self.counts.records)
            try:
                add_new(self.counts.remarks, feedback.conclude(source.entry.has_company))
            except BadRecord as error:
                raise _explained(error, str(source), source) from None
        self.counts.replaced, self.counts.most_replaced = self._replaced.totals, self._replaced.most_frequent()

    def _read(self, source: Source, number: int, feedback: Feedback) -> Iterator[tuple[Location, _Outcome]]:
        records, layout = source.records(self.settings), None
        if not (head := list(itertools.islice(records, 1))):
            raise UserError(f"{source} holds no records.")
        if any(map(kind_of, head[0].fields)):
            head += itertools.islice(records, _SURVEYED_RECORDS - 1)
        for record in itertools.chain(head, records):
            try:
                if layout is None:
                    layout = self._detect_layout(source, record.fields, record.remark)
                    feedback.survey(_picked(head, layout), layout.pick(record.fields)[1])
                picked, unused = layout.pick(record.fields)
                if unused and {"chosen", "rejected"} <= {role_of(name) for name in unused if record.fields[name]}:
                    # A file may have preference records among others.
                    picked, unused = self._detect_layout(source, record.fields, None).pick(record.fields)
                add_new(self.counts.unused_columns, unused)
                for values in instances(picked):
                    try:
                        if record.dropped:
                            raise Dropped(record.dropped)
                        feedback.check(record.fields, unused, values)
                        render = self._render_pair if self.as_pairs else self._render
                        outcome: _Outcome = render(values, source.entry.system)
                    except Dropped as reason:
                        outcome = Dropped(str(reason))  # without the traceback, which holds the record
                    yield (number, record.where), outcome
            except BadRecord as error:
                raise _explained(error, record.where, source) from None

    def _detect_layout(self, source: Source, fields: Mapping[str, Any], remark: str | None) -> Layout:
        layout, remarks = detect_layout(fields, source.entry.columns), [remark] if remark else []
        if (score := source.entry.columns.score) and not source.entry.is_held_out:
            find_column(fields, "score", score)
        rejected = [name for name in fields if role_of(name) == "rejected" and name not in layout.columns.values()]
        if self.as_pairs and "chosen" in layout.columns and not rejected and "rejected" not in layout.columns:
            raise BadRecord(NO_PAIRS)
        if rejected and not self.as_pairs and ("chosen" in layout.columns or "reject" in rejected[0].casefold()):
            remarks.append(f"This is preference data. What {rejected[0]!r} holds or marks is not learned.")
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
        kept = [
            Sample(tokens[:limit], mask[:limit])
            for tokens, mask in samples
            if mask[:limit].any() and not (drops and len(tokens) > limit)
        ]
        if not kept and is_too_long and drops:
            raise Dropped(f"longer than {limit} tokens")
        if not kept:
            raise Dropped(f"no supervised token among the first {limit}" if is_too_long else "no supervised token")
        if is_too_long:
            notes.add(f"{_TRUNCATED} {limit} tokens")
        return kept

    def _windows(self, sample: Sample) -> list[list[Sample]]:
        """Cuts plain text into windows of `max_length` that overlap by one token, so each token is predicted once."""
        windows = []
        for start in range(0, len(sample.tokens) - 1, self.max_length - 1):
            tokens, mask = (array[start : start + self.max_length] for array in sample)
            mask = mask.copy()
            mask[0] = False
            windows.append([Sample(tokens, mask)])
        if not windows:
            raise Dropped("no supervised token")
        return windows


def _picked(records: Sequence[Record], layout: Layout) -> list[tuple[Mapping[str, Any], Mapping[str, Any]]]:
    """Returns the fields and the values of those records that fit a layout."""
    fitting: list[tuple[Mapping[str, Any], Mapping[str, Any]]] = []
    for record in [records[0], *(record for record in records[1:] if not record.dropped)]:
        with contextlib.suppress(BadRecord):
            fitting.append((record.fields, layout.pick(record.fields)[0]))
    return fitting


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


def _explained(error: BadRecord, where: str, source: Source) -> UserError:
    return UserError(f"{where} {error.advice(source.entry.has_company) if isinstance(error, NeedsColumns) else error}")
