"""Reads a source's records as values by role, such as prompt and response, and warns of what is left unused."""

import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from framework.data.formats.comparisons import TWO_ANSWERS, is_two_answers
from framework.data.formats.conversations import with_conversations
from framework.data.formats.counts import RecordCounts, add_new
from framework.data.formats.detection import DataFormat, Detector, NeedsColumns
from framework.data.formats.examples import instances
from framework.data.formats.filters import RecordFilter
from framework.data.formats.values import as_number
from framework.data.sources.columns import is_rejected_answer, listed, normalized, quoted, role_of
from framework.data.sources.files import Source
from framework.data.sources.records import BadRecord, Dropped, Record
from framework.errors import UserError

_IMPORTANT_ROLES = "system", "input", "history", "tools", "input_ids", "chosen"
_IMPORTANT_NAMES = "reasoning", "reasoning_content", "thinking", "tool_calls", "position_ids", "seq_lengths"
_TURN_WEIGHTS = "weights", "loss_weights"
_NO_PAIRS = (
    "is not preference data, which this objective needs. Put the answers in columns 'chosen' and 'rejected', or name "
    "them in data.columns.response and data.columns.rejected"
)


@dataclass
class SourceReader:
    """Reads one file or Hub dataset, and adds its data format, its unused columns and its warnings to `counts`."""

    source: Source
    record_filter: RecordFilter
    counts: RecordCounts
    as_pairs: bool
    """Whether the objective needs preference data."""
    detect: Detector
    fields: Sequence[str]
    """The columns that `data.fields` names."""

    def __iter__(self) -> Iterator[tuple[Record, Mapping[str, Any] | Dropped]]:
        """Yields each record, with its values by role or with the reason to drop it."""
        data_format = None
        has_two_answers = set()
        for record in map(with_conversations, self.source.records()):
            try:
                named = {} if record.dropped else field_values(record.fields, self.fields)
                others = without(record.fields, named)
                if data_format is None:
                    add_new(self.counts.warnings, [record.warning] if record.warning else [])
                    data_format = self._detect(others)
                if record.dropped:
                    raise Dropped(record.dropped)
                self.record_filter.check(record.fields, data_format)
                values = self._pick(others, data_format)
                has_two_answers.add(is_two_answers(values))
                yield from ((record, each) for each in instances(values))
            except Dropped as reason:
                yield record, Dropped(str(reason))  # without the traceback, which holds the record
            except NeedsColumns as error:
                raise UserError(f"{record.where} {error} {self._overrides(error.suggested)}") from None
            except BadRecord as error:
                raise UserError(f"{record.where} {error}") from None
        if data_format is None:
            raise UserError(f"{self.source} holds no records.")
        if has_two_answers == {True}:
            raise UserError(f"{self.source} {TWO_ANSWERS}")

    def _pick(self, fields: Mapping[str, Any], data_format: DataFormat) -> dict[str, Any]:
        values, unused = data_format.pick(fields)
        rejected = [fields[name] for name in unused if role_of(name) == "rejected" and fields[name]]
        if rejected and "chosen" not in values and _is_pair(fields):  # A file may have preference records among others.
            values, unused = self._detect(fields).pick(fields)
        if values.get("response") in rejected:
            raise Dropped("an answer that is also the rejected one")
        add_new(self.counts.unused_columns, unused)
        return values

    def _detect(self, fields: Mapping[str, Any]) -> DataFormat:
        data_format = self.detect(fields, self.source.entry.columns)
        has_rejected = "rejected" in data_format.columns or "rejected" in map(role_of, fields)
        if self.as_pairs and not ("chosen" in data_format.columns and has_rejected):
            raise BadRecord(_NO_PAIRS)
        add_new(self.counts.data_formats, [str(data_format)])
        add_new(self.counts.warnings, self._warnings(fields, data_format))
        return data_format

    def _warnings(self, fields: Mapping[str, Any], data_format: DataFormat) -> Iterator[str]:
        """Warns of the columns and settings that are not used, where the user may expect them to be."""
        used = data_format.columns
        rejected = [name for name in fields if role_of(name) == "rejected" and name not in used.values()]
        if rejected and "chosen" in used and not self.as_pairs:
            yield f"This is preference data. What {rejected[0]!r} holds is not learned."
        _, unused = data_format.pick(fields)
        for name in unused:
            is_important = role_of(name) in _IMPORTANT_ROLES or normalized(name) in _IMPORTANT_NAMES
            if role_of(name) == "mask" or normalized(name) in _TURN_WEIGHTS:
                yield f"The column {name!r} is not applied. To leave a turn out, give its message loss: false."
            elif is_important and as_number(fields[name]) is None:
                yield f"The column {name!r} is not used: the data format is {data_format}."
        if list(used) == ["input_ids"] and unused:
            yield "All tokens are learned, since no column is named 'labels' or 'loss_mask'."
        if self.source.entry.system and used.keys() & {"text", "input_ids"}:
            yield f"The data format {data_format} has no place for data.system."

    def _overrides(self, columns: Mapping[str, str]) -> str:
        """Writes the settings that name these columns: for all files, or for this one among several."""
        if self.source.entry.is_one_of_several:
            named = ",".join(f"{role}:{quoted(name)}" for role, name in columns.items())
            return f"this entry in place of the file's path: {{path:PATH,columns:{{{named}}}}}"
        return " ".join(f"data.columns.{role}={shlex.quote(quoted(name))}" for role, name in columns.items())


def field_values(columns: Mapping[str, Any], names: Sequence[str]) -> dict[str, float]:
    """A record's numbers in the columns that `data.fields` names. True and false are 1 and 0."""
    values = {}
    for name in names:
        if name not in columns:
            raise BadRecord(f"has no column {name!r} for data.fields. Its columns are: {listed(columns)}")
        if (number := as_number(columns[name])) is None:
            raise BadRecord(f"has {columns[name]!r:.40} in {name!r}, but data.fields needs a number there")
        values[name] = number
    return values


def without(columns: Mapping[str, Any], names: Collection[str]) -> Mapping[str, Any]:
    return {name: value for name, value in columns.items() if name not in names} if names else columns


def _is_pair(fields: Mapping[str, Any]) -> bool:
    return any(map(is_rejected_answer, fields)) or any(role_of(name) == "chosen" and fields[name] for name in fields)
