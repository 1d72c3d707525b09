"""Joins the tokens that several models have marked into whole identifiers."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from framework.data.rendering.pseudonyms.names import smallest_piece_regex

PLACE = "place"
"""A town or a country. It is no identifier, but it may be part of an address."""
_WITHIN_ADDRESS = re.compile(r"(?!(?<=\w{4})\. )[ .,()/#'-]*(\r?\n)?[ ,]*")
_WITHIN_OTHERS = re.compile(r"[^\s,;\"]*|[.)]? \(?")
"""What may lie between two words of one identifier. A full stop ends an address, unless it follows an abbreviation."""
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
    return bool((_WITHIN_ADDRESS if kind == "address" else _WITHIN_OTHERS).fullmatch(text, start, end))


def _complete(text: str, words: Sequence[re.Match[str]], kinds: list[str | None]) -> None:
    """Adds to an identifier the words next to it that belong to it, which the models often miss."""

    def adjoin(kind: str, one: int, other: int) -> bool:
        first, second = sorted((one, other))
        if first < 0 or second >= len(words):
            return False
        return _may_lie_within(kind, text, words[first].end(), words[second].start())

    def belongs(kind: str, number: int) -> bool:
        is_digits = kinds[number] is None and words[number][0].isdigit()
        return is_digits or (kind == "address" and kinds[number] in (PLACE, "address"))

    for step in 1, -1:
        for own in range(len(words))[::step]:
            kind = kinds[own]
            neighbor = own + step
            if kind not in ("address", "phone", "number") or not adjoin(kind, own, neighbor):
                continue
            # As "Suite" does in "Elm Street, Suite 5".
            leads_on = kind == "address" and step == 1 and kinds[neighbor] is None and words[neighbor][0][0].isupper()
            if belongs(kind, neighbor) or (leads_on and adjoin(kind, neighbor, own + 2) and belongs(kind, own + 2)):
                kinds[neighbor] = kind


def _trimmed(text: str, spans: Iterable[Span]) -> Iterator[Span]:
    """Leaves a name's title and its possessive ending in the text, and drops what cannot identify anyone."""
    for start, end, kind in spans:
        if kind == "person" and (match := _AROUND_A_NAME.fullmatch(text, start, end)):
            start, end = match.span("name")
        is_long_enough = end - start >= (2 if kind == "person" else 3)
        if is_long_enough and not _FRACTION.fullmatch(text, start, end):
            yield Span(start, end, kind)
