"""Turns records into tokenized samples, and counts every record as used or dropped."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from framework.config.settings import Columns, DataSettings, Rollouts
from framework.data.formats.conversations import Conversation
from framework.data.formats.counts import Location, RecordCounts, add_new
from framework.data.formats.detection import DataFormat, detect_format
from framework.data.formats.examples import to_example, to_prompt
from framework.data.formats.filters import RecordFilter
from framework.data.formats.pretokenized import to_sample
from framework.data.formats.prompts import detect_prompts, expected_answer
from framework.data.formats.reading import SourceReader, field_values, without
from framework.data.rendering.pairs import both_sides, side_by_side, to_pair
from framework.data.rendering.pseudonyms.counts import ReplacementCounts
from framework.data.rendering.renderer import Rendered, Renderer
from framework.data.rendering.templates import knows_chatml
from framework.data.samples import Sample
from framework.data.sources.columns import listed
from framework.data.sources.entries import DataEntry
from framework.data.sources.files import File, Source
from framework.data.sources.readers import file_type
from framework.data.sources.records import BadRecord, Dropped, Record, Unrenderable, UnsupportedContent
from framework.errors import UserError

_BATCH_CHARACTERS = 200_000
_BATCH_RECORDS = 2_000
_DETECTED_RECORDS = 1_000
_TRUNCATED = "truncated to"

_Read = tuple[Record, Mapping[str, Any] | Dropped]
_Outcome = Rendered | Sample | Dropped
"""What becomes of a record before tokenization: text, tokens that it had already, or the reason to drop it."""


class _Item(NamedTuple):
    location: Location
    outcome: _Outcome
    attributes: dict[str, Any]
    """What its samples keep beside their tokens: their `fields`, and what a `Prompt` has."""


@dataclass
class SampleBuilder:
    """Renders, tokenizes and truncates the records of one split, and keeps their `counts`."""

    renderer: Renderer
    settings: DataSettings
    as_pairs: bool
    """Whether a preference record becomes a `SampleGroup`, and not just its chosen sample."""
    rollouts: Rollouts | None = None
    """If it is set, a record becomes a `Prompt`."""

    def __post_init__(self) -> None:
        self.max_length = self.renderer.max_length
        self._vocab_size = len(self.renderer.tokenizer)
        self.counts = RecordCounts(warnings=self.renderer.warnings())
        self._pseudonymizer = self.renderer.text_format.pseudonymizer
        self._replaced = ReplacementCounts(self._pseudonymizer.kinds if self._pseudonymizer else ())

    def samples(
        self, sources: Sequence[Source], on_progress: Callable[[int], None]
    ) -> Iterator[tuple[int, list[Sample], dict[str, Any]]]:
        """Yields each record's entry, samples and attributes. It reads no further than `max_samples` needs."""
        for entry, numbers in itertools.groupby(range(len(sources)), key=lambda number: sources[number].entry):
            outcomes = self._outcomes({number: sources[number] for number in numbers})
            wanted = self._wanted(entry)
            while batch := _next_batch(outcomes, wanted):
                for groups, attributes in self._encode(batch):
                    for samples in groups:
                        if kept := samples[:wanted]:
                            wanted -= len(kept)
                            yield entry.number, kept, attributes
                    if not wanted:
                        break
                on_progress(self.counts.records)
        self.counts.replaced = self._replaced.totals
        self.counts.most_replaced = self._replaced.most_frequent()

    def _outcomes(self, sources: Mapping[int, Source]) -> Iterator[_Item]:
        """Reads and renders the records of one entry's sources, which are keyed by their number in the split."""
        fields = self.settings.fields
        record_filter = RecordFilter(list(sources.values()), self.settings.min_score, self._detect, fields)
        for number, source in sources.items():
            is_text = isinstance(source, File) and file_type(source.path) == "text"
            reader = SourceReader(source, record_filter, self.counts, self.as_pairs, self._detect, fields)
            for record, values in self._read_ahead(iter(reader), source.entry):
                location = number, record.where
                try:
                    if isinstance(values, Dropped):
                        raise values
                    if self.rollouts and is_text and record.fields.keys() == {"text"}:
                        raise BadRecord("is plain text. Give the prompts as JSON lines, or as a table with a header")
                    item = _Item(location, self._render(values, source.entry.system), self._attributes(record, values))
                except Dropped as reason:
                    item = _Item(location, Dropped(str(reason)), {})  # without the traceback, which holds the record
                except BadRecord as error:
                    raise UserError(f"{record.where} {error}") from None
                yield item

    def _read_ahead(self, records: Iterator[_Read], entry: DataEntry) -> Iterator[_Read]:
        """Has the pseudonyms' models read the records in batches, before they are rendered one by one."""
        if not (self._pseudonymizer and self._pseudonymizer.detector):
            yield from records
            return
        while batch := list(itertools.islice(records, min(_DETECTED_RECORDS, self._wanted(entry)))):
            examples = []
            for _, values in batch:
                with contextlib.suppress(BadRecord, Dropped, Unrenderable):  # Rendering will report it.
                    if not isinstance(values, Dropped) and "input_ids" not in values:
                        examples += self._examples(values, entry.system)
            self._pseudonymizer.prepare(examples)
            yield from batch

    def _wanted(self, entry: DataEntry) -> int:
        return min(entry.max_samples or sys.maxsize, self.settings.max_samples or sys.maxsize)

    def _examples(self, values: Mapping[str, Any], system: str | None) -> list[Conversation | str]:
        """A record's one example, or the chosen and the rejected one."""
        if self.rollouts:
            return [to_prompt(values, system)]
        return [to_example(side, system) for side in (both_sides(values) if self.as_pairs else [values])]

    def _detect(self, columns: Mapping[str, Any], configured: Columns) -> DataFormat:
        detect = detect_prompts if self.rollouts else detect_format
        return detect(without(columns, self.settings.fields), configured)

    def _attributes(self, record: Record, values: Mapping[str, Any]) -> dict[str, Any]:
        fields = field_values(record.fields, self.settings.fields)
        if not self.rollouts:
            return {"fields": fields} if fields else {}
        expected = expected_answer(values)
        if expected is None and self.rollouts.needs_expected:
            raise BadRecord(
                "has no one answer to compare the model's with. Name its column in data.columns.response, or set "
                f"objective.reward_funcs. Its columns are: {listed(record.fields)}"
            )
        if self.rollouts.needs_expected:  # No function reads the rest, so the cache does not hold it.
            return {"fields": fields, "where": record.where, "expected": expected}
        prompt = values.get("messages") or values.get("prompt")
        given = prompt if isinstance(prompt, str) and "messages" not in values else to_prompt(values, None).messages
        columns = {name: value for name, value in record.fields.items() if name != "prompt"}
        return {"fields": fields, "where": record.where, "given": given, "expected": expected, "columns": columns}

    def _render(self, values: Mapping[str, Any], system: str | None) -> Rendered | Sample:
        try:
            if "input_ids" in values:
                if self._pseudonymizer:
                    raise BadRecord("is tokenized already, so data.pseudonyms cannot treat it. Give the data as text")
                return to_sample(values, self._vocab_size)
            examples = self._examples(values, system)
            rendered = [self.renderer.render(each, bool(self.rollouts), examples) for each in examples]
            return side_by_side(*rendered) if self.as_pairs else rendered[0]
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

    def _encode(self, batch: Sequence[_Item]) -> Iterator[tuple[list[list[Sample]], dict[str, Any]]]:
        """Yields the groups of samples of each record that is used, with its attributes."""
        encoded = iter(self.renderer.encode([outcome for _, outcome, _ in batch if isinstance(outcome, Rendered)]))
        for location, outcome, attributes in batch:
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
                yield groups, attributes

    def _groups(self, samples: list[Sample], is_document: bool, notes: set[str]) -> list[list[Sample]]:
        """Fits a record's samples into `max_length`."""
        if self.rollouts:  # A prompt that was cut would be another one.
            if len(samples[0].tokens) >= self.max_length:
                raise Dropped(too_long(self.max_length))
            return [[Sample(samples[0].tokens, np.zeros_like(samples[0].mask))]]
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


def _next_batch(items: Iterator[_Item], most: int) -> list[_Item]:
    batch = []
    size = 0
    for item in itertools.islice(items, min(most, _BATCH_RECORDS)):
        batch.append(item)
        outcome = item.outcome
        if isinstance(outcome, Rendered):
            size += sum(len(passage.text) for passage in outcome.passages)
        elif isinstance(outcome, Sample):
            size += len(outcome.tokens)
        if size >= _BATCH_CHARACTERS:
            break
    return batch
