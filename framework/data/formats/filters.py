"""Decides which records are learned. It follows `data.filter` and the labels of published formats, and never guesses.

A verdict is a value that says whether an answer is good, such as `is_correct`. An unused column stops the run if its
name suggests a verdict and it has just two values, or if it names splits.
"""

import contextlib
import functools
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from framework.config.settings import flatten
from framework.data.formats.conversations import with_conversations
from framework.data.formats.detection import DataFormat, Detector, detect_format
from framework.data.formats.messages import are_messages, is_known_key, is_message, speaker_of
from framework.data.formats.values import as_number, parsed
from framework.data.sources.columns import (
    column_key,
    is_rejected_answer,
    is_split_name,
    normalized,
    quoted,
    role_of,
    split_of,
    words_of,
)
from framework.data.sources.files import Source
from framework.data.sources.records import BadRecord, Dropped
from framework.errors import UserError

_VERDICT_WORD = re.compile(
    "(?:un|in|dis|non)?(?:label|verdict|score|rat(?:e|ing)|rank|grade|reward|quality|helpful|correct|judge?(?:ment)?"
    "|prefer(?:red|ence)?|thumb|desirable|like|pass|fail(?:ure)?|success(?:ful)?|approv(?:e|al)|accept(?:able)?"
    "|feedback|(?:up|down)?vote|weight|loss|chosen|reject|good|bad|wrong|flag(?:ged)?|safe|valid|verified|(?:re)?solve"
    "|keep|include|exclude|ok|toxic|harmful|hallucinat(?:e|ion)|delete|skip|ignore|status|outcome|error|kto"
    "|train|test|eval|holdout)(?:s|e?d|ness)?"
)
_SPLIT_WORD = re.compile("(?:split|partition|(?:sub|data)?set|fold)s?")
_EMPTY = "null"
_MOST_VALUES = 50


class RecordFilter:
    """Drops the records of one entry that are not to be learned.

    If the settings name a column, or a record has one that may decide, it first counts the values in all the entry's
    files. Only the whole data shows how many values a column has, and so a question comes before the tokenizing.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        min_score: float | None,
        detect: Detector = detect_format,
        fields: Sequence[str] = (),
    ) -> None:
        """The columns in `fields` are the objective's to interpret, and drop nothing."""
        self._sources = sources
        self._detect = detect
        self._entry = sources[0].entry
        self._min_score = min_score
        self._score = self._entry.columns.score and column_key(self._entry.columns.score)
        given = dict.fromkeys(fields, "all") | flatten(self._entry.filter)
        self._given = {column_key(column): kept for column, kept in given.items()}
        self._named = {*self._given, self._score} if self._score else set(self._given)
        self._own_splits = {"val", "test"} if self._entry.is_held_out else {"train"}
        self._kept: dict[str, set[str]] | None = None
        """The values that each filtered column may have, once the files are counted."""

    def check(self, fields: Mapping[str, Any], data_format: DataFormat) -> None:
        """Raises `Dropped` for a record that is left out."""
        if self._kept is None:
            if not self._named and not any(_may_decide(*each) for each in _unused_values(fields, data_format)):
                return
            self._kept = self._count_and_decide()
        for column, kept in self._kept.items():
            if not set(map(_canonical, _values_of(fields, column) or [None])) <= kept:
                raise Dropped(f"another value in {column!r} than {' or '.join(sorted(kept))}")
        if self._score and self._min_score is not None:
            for given in _values_of(fields, self._score) or [None]:
                if _canonical(given) == _EMPTY:
                    raise Dropped(f"no score in {self._score!r}")
                if (score := as_number(given)) is None:
                    raise BadRecord(f"has {given!r:.40} in {self._score!r}, which is not a number")
                if score < self._min_score:
                    raise Dropped(f"a score under {self._min_score:g}")

    def _count_and_decide(self) -> dict[str, set[str]]:
        """Returns the values to keep. Raises `UserError` for an unclear column, in one file or in all together."""
        whole = _ValueCounts(self._entry.setting)
        parts = [self._count(source, whole) for source in self._sources]
        for column in sorted(self._named - whole.values.keys()):
            if not self._entry.is_held_out:
                key = "columns.score" if column == self._score else "filter"
                raise UserError(f"data.{key} names {column!r}, and no record of {whole.name} has a value there.")
            self._given.pop(column, None)
            self._score = None if column == self._score else self._score
        kept = {column: {"true", "1"} for column in whole.published_labels() - self._named}
        for counts in *parts, whole:
            for column in counts.values:
                if column not in self._named and column not in kept:
                    self._refuse_if_unclear(counts.name, column, counts.of(column))
        for column, values in self._given.items():
            if values != "all":
                kept[column] = set(map(_canonical, values if isinstance(values, list) else [values]))
        return kept

    def _count(self, source: Source, whole: "_ValueCounts") -> "_ValueCounts":
        """Counts the values of one file, and adds them to `whole` too."""
        counts = _ValueCounts(str(source))
        data_format = None
        for record in map(with_conversations, source.records()):
            if record.dropped:
                continue
            try:
                data_format = data_format or self._detect(record.fields, self._entry.columns)
            except BadRecord:  # It is reported when the file is tokenized.
                break
            found = list(_unused_values(record.fields, data_format))
            found += [(column, value) for column in self._named for value in _values_of(record.fields, column)]
            distinct = dict.fromkeys((column, _canonical(value)) for column, value in found)
            for each in counts, whole:
                each.add(distinct, data_format)
        return counts

    def _refuse_if_unclear(self, name: str, column: str, counts: Counter[str]) -> None:
        """Raises `UserError` with the column's values, and with the settings that keep each."""
        if self._names_splits(column, counts):
            meaning = "names splits"
            offered = [value for value in counts if split_of(value) in {*self._own_splits, None}]
        elif _is_verdict_name(column) and 2 in (len(counts), len(counts.keys() - {_EMPTY})):
            meaning = "may mark some answers as bad"
            offered = list(counts)
        else:
            return
        shown = ", ".join(f"{value:.40} ({count:,})" for value, count in counts.most_common(10))
        lines = [f"{name} has a column {column!r} that {meaning}. Its records have: {shown}. Say which of them to use:"]
        for value in offered[:10]:
            is_plain = re.fullmatch(r"[\w.-]+", value, re.ASCII) and value != "all"  # In a list, `all` is a value.
            setting = self._setting(column, value if is_plain else f"[{quoted(value)}]")
            lines.append(f"  {setting}  keeps those with {value:.40}")
        raise UserError("\n".join([*lines, f"  {self._setting(column, 'all')}  keeps all"]))

    def _names_splits(self, column: str, values: Collection[str]) -> bool:
        if not _is_split_column(column):
            named = {split_of(value) for value in values if is_split_name(value)}
            return "train" in named and len(named) > 1
        splits = set(map(split_of, values)) - {None}
        return len(splits) > 1 or bool(splits - self._own_splits) or ("split" in words_of(column) and len(values) > 1)

    def _setting(self, column: str, value: str) -> str:
        if self._entry.is_one_of_several:
            return f"filter:{{{column}:{value}}} in its entry, {{path:PATH,filter:{{...}}}},"
        return f"data.filter.{column}={shlex.quote(value)}"


@dataclass
class _ValueCounts:
    """How many records of a file, or of all files of an entry, have each value in each column."""

    name: str
    records: int = 0
    are_completions: bool = True
    """Whether all records have their answer in a column `completion`."""
    values: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def add(self, found: Collection[tuple[str, str]], data_format: DataFormat) -> None:
        self.records += 1
        self.are_completions &= normalized(data_format.columns.get("response", "")) == "completion"
        for column, value in found:
            if value != _EMPTY:
                counts = self.values[column]
                if value in counts or len(counts) < _MOST_VALUES or is_split_name(value):
                    counts[value] += 1

    def of(self, column: str) -> Counter[str]:
        counts = self.values[column]
        return counts + Counter({_EMPTY: self.records - counts.total()})

    def published_labels(self) -> set[str]:
        """LLaMA-Factory's `kto_tag`, and the `label` of true and false that TRL has beside a `completion`."""
        formats = {"kto_tag": {"true", "false", "1", "0"}}
        if self.are_completions:
            formats["label"] = {"true", "false"}
        return {column for column in formats.keys() & self.values.keys() if self.of(column).keys() <= formats[column]}


def _may_decide(column: str, value: Any) -> bool:
    """Whether a column, by its name or by this value of it, may be about which records to learn."""
    return _is_verdict_name(column) or _is_split_column(column) or is_split_name(value)


def _is_split_column(column: str) -> bool:
    return any(map(_SPLIT_WORD.fullmatch, words_of(column)))


@functools.lru_cache(maxsize=1024)
def _is_verdict_name(column: str) -> bool:
    return any(map(_VERDICT_WORD.fullmatch, words_of(column)))


def _unused_values(fields: Mapping[str, Any], data_format: DataFormat) -> Iterator[tuple[str, Any]]:
    """Yields all values that the data format does not read: those of other columns, and of unknown keys on messages."""
    for column, value in fields.items():
        role = data_format.role(column)
        if role is None and not is_rejected_answer(column):
            yield from _leaves(column, value)
        elif isinstance(value, list) and (role in ("messages", "history", "instances") or are_messages(value)):
            for key, item in (pair for each in value if isinstance(each, dict) for pair in each.items()):
                if not is_known_key(key) and role_of(key) not in ("prompt", "input", "response", "system"):
                    yield from _leaves(f"{column}.{key}", item)


def _values_of(fields: Mapping[str, Any], column: str) -> list[Any]:
    """Returns a record's values in a column. One inside a list, such as `messages.rating`, has one for each item."""
    around = (name for name in fields if f"{column}.".startswith(f"{column_key(name)}."))
    return [value for name in around for key, value in _leaves(name, fields[name]) if key == column]


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields the values at any depth, also of JSON in a cell, each under a key such as `metadata.reward`."""
    if isinstance(value, str) and value.startswith(("{", "[{")):
        with contextlib.suppress(BadRecord):
            value = parsed(value, name)
    if isinstance(value, dict):
        for key, item in value.items():
            if not (is_message(value) and speaker_of(value) and is_known_key(key)):
                yield from _leaves(f"{name}.{key}", item)
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for item in value:
            yield from _leaves(name, item)
    elif value is not None:
        yield column_key(name), value


def _canonical(value: Any) -> str:
    """Writes a value in one way, whatever its file type: 1.0 is 1, True is true, and an empty cell is null."""
    text = re.sub(r"\A(-?\d+)\.0*\Z", r"\1", str(value)[:1000].strip().casefold())
    return _EMPTY if value is None or isinstance(value, BadRecord) or text in ("", "nan", "n/a", "#n/a") else text
