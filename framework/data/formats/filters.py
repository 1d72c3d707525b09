"""Decides which records are learned. It follows `data.filter` and the marks of published formats, and never guesses.

Any other column stops the run if its name suggests a verdict and it has just two values, or if it names splits.
"""

import contextlib
import functools
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from framework.config.settings import DataSettings, flatten
from framework.data.formats.detection import Layout, detect_layout
from framework.data.formats.messages import are_messages, is_known_key, is_message, speaker_of
from framework.data.formats.reading import read_records
from framework.data.formats.values import as_number, parsed
from framework.data.sources.columns import (
    column_key,
    is_rejected_answer,
    is_split_name,
    normalized,
    role_of,
    split_of,
    words_of,
)
from framework.data.sources.records import BadRecord, Dropped
from framework.errors import UserError

if TYPE_CHECKING:
    from framework.data.sources.files import Source

_VERDICT_WORD = re.compile(
    "(?:un|in|dis|non)?(?:label|verdict|score|rat(?:e|ing)|rank|grade|reward|quality|helpful|correct|judge?(?:ment)?"
    "|prefer(?:red|ence)?|thumb|desirable|like|pass|fail(?:ure)?|success(?:ful)?|approv(?:e|al)|accept(?:able)?"
    "|feedback|(?:up|down)?vote|weight|loss|chosen|reject|good|bad|wrong|flag(?:ged)?|safe|valid|verified|(?:re)?solve"
    "|keep|include|exclude|ok|toxic|harmful|hallucinat(?:e|ion)|delete|skip|ignore|status|outcome|error|kto"
    "|train|test|eval|holdout)(?:s|e?d|ness)?"
)
_SPLIT_WORD = re.compile("(?:split|partition|(?:sub|data)?set|fold)s?")
_EMPTY, _MOST_VALUES = "null", 50


class RecordFilter:
    """Drops the records of one entry that are not to be learned."""

    def __init__(self, sources: Sequence["Source"], settings: DataSettings) -> None:
        self._sources, self._settings, self._entry = sources, settings, sources[0].entry
        self._score = self._entry.columns.score and column_key(self._entry.columns.score)
        self._given = {column_key(column): kept for column, kept in flatten(self._entry.filter).items()}
        self._named = {*self._given, *filter(None, [self._score])}
        self._own_splits = {"val", "test"} if self._entry.is_held_out else {"train"}
        self._kept: dict[str, set[str]] | None = None
        """The values that each filtered column may have. Finding that out takes a reading of all the records."""

    def check(self, fields: Mapping[str, Any], layout: Layout) -> None:
        """Raises `Dropped` for a record that is left out."""
        if self._kept is None:
            if not self._named and not any(_may_decide(*each) for each in _unused_values(fields, layout)):
                return
            self._kept = self._survey()
        for column, kept in self._kept.items():
            if not set(map(_spelling, _values_of(fields, column) or [None])) <= kept:
                raise Dropped(f"another value in {column!r} than {' or '.join(sorted(kept))}")
        if self._score and self._settings.min_score is not None:
            for given in _values_of(fields, self._score) or [None]:
                if _spelling(given) == _EMPTY:
                    raise Dropped(f"no score in {self._score!r}")
                if (score := as_number(given)) is None:
                    raise BadRecord(f"has {given!r:.40} in {self._score!r}, which is not a number")
                if score < self._settings.min_score:
                    raise Dropped(f"a score under {self._settings.min_score:g}")

    def _survey(self) -> dict[str, set[str]]:
        """Counts the values of each file, and of all together. Raises `UserError` for a column that is in doubt."""
        whole = _Counts.joined(parts := [self._count(source, self._named) for source in self._sources])
        kept = {column: {"true", "1"} for column in whole.published_marks() - self._named}
        for column in sorted(self._named - whole.values.keys()):
            if not self._entry.is_held_out:
                key = "columns.score" if column == self._score else "filter"
                raise UserError(
                    f"data.{key} names {column!r}, and no record of {self._entry.setting} has a value there."
                )
            self._given.pop(column, None)
            self._score = None if column == self._score else self._score
        for sources, counts in [*zip(([each] for each in self._sources), parts, strict=True), (self._sources, whole)]:
            for column in (each for each in counts.values if each not in self._named and each not in kept):
                if self._names_splits(column, counts.of(column)) or _may_be_verdict(column, counts.of(column)):
                    raise self._question(sources, column)
        listed = {column: each if isinstance(each, list) else [each] for column, each in self._given.items()}
        return kept | {
            column: set(map(_spelling, each)) for column, each in listed.items() if self._given[column] != "all"
        }

    def _count(self, source: "Source", named: Collection[str]) -> "_Counts":
        counts, layout = _Counts(), None
        for record in (each for each in read_records(source, self._settings) if not each.dropped):
            try:
                layout = layout or detect_layout(record.fields, self._entry.columns)
            except BadRecord:  # It is reported when the file's turn comes.
                break
            found = [each for each in _unused_values(record.fields, layout) if _may_decide(*each)]
            found += [(column, value) for column in named for value in _values_of(record.fields, column)]
            counts.add(found, has_completion=normalized(layout.columns.get("response", "")) == "completion")
        return counts

    def _names_splits(self, column: str, counts: Counter[str]) -> bool:
        words, kinds = words_of(column), set(map(split_of, counts)) - {None}
        if not any(map(_SPLIT_WORD.fullmatch, words)):
            return "train" in kinds and len(kinds) > 1 and all(is_split_name(each) for each in counts if split_of(each))
        return len(kinds) > 1 or bool(kinds - self._own_splits) or ("split" in words and len(counts) > 1)

    def _question(self, sources: Sequence["Source"], column: str) -> UserError:
        """Shows all of a column's values, with the ways to go on."""
        counts = _Counts.joined([self._count(source, [column]) for source in sources]).of(column)
        meaning, offered = "may mark some answers as bad", list(counts)
        if not _may_be_verdict(column, counts) or self._names_splits(column, counts):
            meaning, offered = "names splits", [each for each in counts if split_of(each) in {*self._own_splits, None}]
        shown = ", ".join(f"{value:.40} ({count:,})" for value, count in counts.most_common(10))
        ways = [(self._setting(column, _typed(value)), f"keeps those with {value:.40}") for value in offered[:10]]
        lines = "".join(f"\n  {way}  {effect}" for way, effect in [*ways, (self._setting(column, "all"), "keeps all")])
        return UserError(
            f"{sources[0] if len(sources) == 1 else self._entry.setting} has a column {column!r} that {meaning}. Its "
            f"records have: {shown}. Say which of them to use:{lines}"
        )

    def _setting(self, column: str, value: str) -> str:
        if not self._entry.has_company:
            return shlex.quote(f"data.filter.{column}={value}")
        return f"filter:{{{column}:{value}}} in its entry, {{path:PATH,filter:{{...}}}},"


class _Counts:
    """How many records have each value in the columns that may decide."""

    def __init__(self) -> None:
        self.records, self.completions = 0, 0
        self.values: defaultdict[str, Counter[str]] = defaultdict(Counter)

    @classmethod
    def joined(cls, parts: Sequence["_Counts"]) -> "_Counts":
        whole = cls()
        for part in parts:
            whole.records += part.records
            whole.completions += part.completions
            for column, counts in part.values.items():
                whole.values[column].update(counts)
        return whole

    def add(self, found: Sequence[tuple[str, Any]], has_completion: bool) -> None:
        self.records += 1
        self.completions += has_completion
        for column, value in dict.fromkeys((column, _spelling(value)) for column, value in found):
            if value != _EMPTY and (value in self.values[column] or len(self.values[column]) < _MOST_VALUES):
                self.values[column][value] += 1

    def of(self, column: str) -> Counter[str]:
        counts = self.values[column]
        return counts + Counter({_EMPTY: self.records - counts.total()})

    def published_marks(self) -> set[str]:
        """LLaMA-Factory's `kto_tag`, and the `label` of true and false that TRL has beside a `completion`."""
        formats = {"kto_tag": {"true", "false", "1", "0"}}
        if self.completions == self.records:
            formats["label"] = {"true", "false"}
        return {column for column in formats.keys() & self.values.keys() if self.of(column).keys() <= formats[column]}


def _may_be_verdict(column: str, counts: Counter[str]) -> bool:
    return _is_verdict_name(column) and 2 in (len(counts), len(counts.keys() - {_EMPTY}))


def _may_decide(column: str, value: Any) -> bool:
    """Whether a column, by its name or by this value of it, may be about which records to learn."""
    if _is_verdict_name(column) or any(map(_SPLIT_WORD.fullmatch, words_of(column))):
        return True
    return is_split_name(value)


@functools.lru_cache(maxsize=1024)
def _is_verdict_name(column: str) -> bool:
    return any(map(_VERDICT_WORD.fullmatch, words_of(column)))


def _unused_values(fields: Mapping[str, Any], layout: Layout) -> Iterator[tuple[str, Any]]:
    """Yields all values that the layout does not read: those of other columns, and of unknown keys on messages."""
    for column, value in fields.items():
        if (role := layout.role(column)) is None and not is_rejected_answer(column):
            yield from _leaves(column, value)
        elif isinstance(value, list) and (role in ("messages", "history", "instances") or are_messages(value)):
            for key, item in (pair for each in value if isinstance(each, dict) for pair in each.items()):
                if not is_known_key(key) and role_of(key) not in ("prompt", "input", "response", "system"):
                    yield from _leaves(f"{column}.{key}", item)


def _values_of(fields: Mapping[str, Any], column: str) -> list[Any]:
    """A column inside a list, such as `messages.rating`, has a value for each item."""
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


def _spelling(value: Any) -> str:
    """Spells a value in one way, whatever its file's format: 1.0 is 1, True is true, and an empty cell is null."""
    text = re.sub(r"\A(-?\d+)\.0*\Z", r"\1", str(value)[:1000].strip().casefold())
    return _EMPTY if value is None or isinstance(value, BadRecord) or text in ("", "nan", "n/a", "#n/a") else text


def _typed(value: str) -> str:
    """Writes a value for Hydra. In a list, `all` is a value like any other."""
    is_plain = re.fullmatch(r"[\w.-]+", value, re.ASCII) and value != "all"
    return value if is_plain else "['{}']".format(value.replace("'", "\\'").replace("${", "\\${"))
