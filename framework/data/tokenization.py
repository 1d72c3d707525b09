"""Turns records into tokenized samples, and counts every record as used or dropped."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from framework.data.conversations import instances, to_example
from framework.data.layouts import Layout, detect_layout
from framework.data.masks import Rendered, Renderer
from framework.data.records import BadRecord, Dropped, Record, Unrenderable, UnsupportedMedia
from framework.data.samples import Sample
from framework.data.sources import Source
from framework.errors import UserError
from framework.settings import DataSettings

_BATCH_CHARACTERS = 500_000


@dataclass
class RecordCounts:
    """How many of a split's records were used or dropped, and why. `records` is `used` plus all of `dropped`."""

    records: int = 0
    used: int = 0
    dropped: dict[str, int] = field(default_factory=Counter)
    notes: dict[str, int] = field(default_factory=Counter)
    """Counts of the records that were used with a warning, such as a truncation."""
    layouts: list[str] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


@dataclass
class SampleBuilder:
    """Renders, tokenizes and truncates the records of one split, and keeps their `counts`."""

    renderer: Renderer
    settings: DataSettings
    max_length: int
    template_advice: str
    counts: RecordCounts = field(default_factory=RecordCounts)

    def samples(self, sources: Sequence[Source], on_progress: Callable[[int], None]) -> Iterator[Sample]:
        batch: list[Rendered] = []
        characters = 0
        for source in sources:
            for rendered in self._render(source):
                batch.append(rendered)
                characters += len(rendered.text)
                if characters >= _BATCH_CHARACTERS:
                    yield from self._encode(batch)
                    on_progress(self.counts.records)
                    batch, characters = [], 0
        yield from self._encode(batch)

    def _render(self, source: Source) -> Iterator[Rendered]:
        layout = None
        for record in source.records(self.settings):
            try:
                if layout is None:
                    layout = detect_layout(record.fields, self.settings.columns)
                    _add_new(self.counts.layouts, [str(layout)])
                    _add_new(self.counts.remarks, [record.remark] if record.remark else [])
                yield from self._render_record(record, layout)
            except BadRecord as error:
                raise UserError(f"{record.where} {error}") from None
        if layout is None:
            raise UserError(f"{source} holds no records.")

    def _render_record(self, record: Record, layout: Layout) -> Iterator[Rendered]:
        picked, unused = layout.pick(record.fields)
        _add_new(self.counts.unused_columns, unused)
        for values in instances(picked):
            self.counts.records += 1
            try:
                if record.dropped:
                    raise Dropped(record.dropped)
                yield self.renderer.render(to_example(values))
            except Dropped as reason:
                self.counts.dropped[str(reason)] += 1
            except Unrenderable as part:
                if self.settings.unrenderable == "refuse":
                    advice = "" if isinstance(part, UnsupportedMedia) else f"{self.template_advice}, or "
                    raise BadRecord(
                        f"has {part}, which the chat template cannot render. Set {advice}data.unrenderable=drop "
                        "to leave such records out."
                    ) from None
                self.counts.dropped[f"the template cannot render {part}"] += 1

    def _encode(self, batch: Sequence[Rendered]) -> Iterator[Sample]:
        for rendered, sample in zip(batch, self.renderer.encode(batch), strict=True):
            try:
                samples = self._windows(sample) if rendered.spans is None else [self._truncate(sample, rendered.notes)]
            except Dropped as reason:
                self.counts.dropped[str(reason)] += 1
                continue
            self.counts.used += 1
            for note in rendered.notes:
                self.counts.notes[note] += 1
            yield from samples

    def _truncate(self, sample: Sample, notes: set[str]) -> Sample:
        if len(sample.tokens) > self.max_length:
            if self.settings.too_long == "drop":
                raise Dropped(f"longer than {self.max_length} tokens")
            sample = Sample(sample.tokens[: self.max_length], sample.mask[: self.max_length])
            if not sample.mask.any():
                raise Dropped(f"no supervised token among the first {self.max_length}")
            notes.add(f"truncated to {self.max_length} tokens")
        if not sample.mask.any():
            raise Dropped("no supervised token")
        return sample

    def _windows(self, sample: Sample) -> list[Sample]:
        """Cuts plain text into windows of `max_length` that overlap by one token, so each token is predicted once."""
        windows = []
        for start in range(0, len(sample.tokens) - 1, self.max_length - 1):
            tokens, mask = (array[start : start + self.max_length].copy() for array in sample)
            mask[0] = False
            windows.append(Sample(tokens, mask))
        if not windows:
            raise Dropped("no supervised token")
        return windows


def _add_new(names: list[str], more: Sequence[str]) -> None:
    names += [name for name in more if name not in names][: 30 - len(names)]
