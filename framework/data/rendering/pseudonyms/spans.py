"""Joins the tokens that several models have marked into whole identifiers."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from framework.data.rendering.pseudonyms.names import smallest_piece_regex

PLACE = "place"
"""A town or a country. It is no identifier, but it may be part of an address."""
_END_OF_SENTENCE = re.compile(r"(?<=\w{4})\. ")
"""A full stop that follows no abbreviation."""
_WITHIN_ADDRESS = re.compile(r"[ \u00a0.,()/#'-]*(\r?\n)?[ ,]*")
_WITHIN_OTHERS = re.compile(r"[^\s,;\"]*|[.)]?[ \u00a0]\(?")
"""What may lie between two words of one identifier."""
_COMPLETED = "address", "phone", "number"
_FRACTION = re.compile(r"\d+\.\d+")
_AROUND_A_NAME = re.compile(r"(?:(?:mrs?|ms|miss|dr|prof)\b\W*)*(?P<name>.*?)(?:['\u2019]s)?", re.I | re.S)


class Span(NamedTuple):
    """The characters of a text that are an identifier, or a part of one."""

    start: int
    end: int
    kind: str


def joined(text: str, parts: Sequence[Span]) -> list[Span]:
    """Widens the parts to whole words, and joins neighboring words. Where two parts differ, the first one holds."""
    marks: list[str | None] = [None] * len(text)
    for start, end, kind in sorted(parts, key=lambda part: part.kind == PLACE)[::-1]:
        marks[start:end] = [kind] * (end - start)
    words = list(smallest_piece_regex().finditer(text))
    kinds = [_kind_of(marks[word.start() : word.end()]) for word in words]
    _complete(text, words, kinds)
    spans: list[Span] = []
    previous_end = 0
    for word, word_kind in zip(words, kinds, strict=True):
        if word_kind and word_kind != PLACE:
            follows = bool(spans) and spans[-1].end == previous_end and _is_alike(spans[-1].kind, word_kind)
            is_marked = all(marks[previous_end : word.start()])
            if follows and (is_marked or _may_lie_within(spans[-1].kind, text, previous_end, word.start())):
                spans[-1] = spans[-1]._replace(end=word.end())
            else:
                spans.append(Span(*word.span(), word_kind))
        previous_end = word.end()
    return list(_trimmed(text, spans))


def _kind_of(marks: Sequence[str | None]) -> str | None:
    return min(filter(None, marks), key=lambda kind: kind == PLACE, default=None)


def _is_alike(kind: str, other: str) -> bool:
    """The models often waver between these kinds within one identifier."""
    return kind == other or {kind, other} <= {"phone", "number", "credential"}


def _may_lie_within(kind: str, text: str, start: int, end: int) -> bool:
    within = _WITHIN_ADDRESS if kind == "address" else _WITHIN_OTHERS
    return bool(within.fullmatch(text, start, end)) and not _END_OF_SENTENCE.match(text, start)


def _complete(text: str, words: Sequence[re.Match[str]], kinds: list[str | None]) -> None:
    """Adds to an identifier the words next to it that belong to it, which the models often miss."""
    gaps = [(first.end(), second.start()) for first, second in itertools.pairwise(words)]

    def belongs(number: int, kind: str, gap: int) -> bool:
        """Digits belong to any number or address, and places to an address."""
        is_digits = kinds[number] is None and words[number][0].isdigit()
        fits = is_digits or (kind == "address" and kinds[number] in (PLACE, "address"))
        return fits and _may_lie_within(kind, text, *gaps[gap])

    for number in range(1, len(words)):
        kind = kinds[number - 1]
        if kind in _COMPLETED and belongs(number, kind, number - 1):
            kinds[number] = kind
        elif kind == "address" and kinds[number] is None and words[number][0][0].isupper() and number < len(gaps):
            is_bridge = _may_lie_within(kind, text, *gaps[number - 1]) and belongs(number + 1, kind, number)
            kinds[number] = kind if is_bridge else None  # as "Suite" is in "Elm Street, Suite 5"
    for number in reversed(range(len(gaps))):
        kind = kinds[number + 1]
        if kind in _COMPLETED and belongs(number, kind, number):
            kinds[number] = kind


def _trimmed(text: str, spans: Iterable[Span]) -> Iterator[Span]:
    """Leaves a name's title and its possessive ending in the text, and drops what cannot identify anyone."""
    for start, end, kind in spans:
        if kind == "person" and (match := _AROUND_A_NAME.fullmatch(text, start, end)):
            start, end = match.span("name")
        is_long_enough = end - start >= (2 if kind == "person" else 3)
        if is_long_enough and not _FRACTION.fullmatch(text, start, end):
            yield Span(start, end, kind)
