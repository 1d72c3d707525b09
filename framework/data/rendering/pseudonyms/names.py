"""The user's list of names. Each word of it has an invented word as its stand-in."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence

from framework.data.rendering.pseudonyms.cipher import keyed_number

# Few real words are three such syllables and an ending, so a stand-in can be told from the text around it.
_CONSONANTS = "bdfglmnprstv"
_VOWELS = "aeiou"
_ENDINGS = "kxz"
_STAND_IN = re.compile(f"(?:[{_CONSONANTS}][{_VOWELS}]){{3,8}}[{_ENDINGS}]", re.IGNORECASE | re.ASCII)
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
"""Thai, Lao, Japanese, Chinese and Korean, in which a name need not have spaces around it."""
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
_LONGEST_PARTICLE = 3

Edit = tuple[int, int, str]
"""A range of a text, and what takes its place."""


class Names:
    """Finds the words of listed names. One in lower case counts only beside another word of the same name."""

    def __init__(self, key: bytes, names: Sequence[str]) -> None:
        self.listed = list(names)
        spellings: dict[str, str] = {}
        self._neighbors: set[tuple[str, str]] = set()
        self._in_any_case: set[str] = set()
        for words in map(words_of, names):
            keys = list(map(folded, words))
            spellings |= zip(keys, words, strict=True)
            self._neighbors.update(itertools.permutations(keys[:8], 2))
            if len(words) == 1 and words[0].islower():
                self._in_any_case.update(keys)
        self._stand_ins: dict[str, str] = {}
        self._originals: dict[str, str] = {}
        for word, spelling in sorted(spellings.items()):
            stand_in = next(each for each in _invented(key, word) if each not in self._originals)
            self._stand_ins[word] = stand_in
            self._originals[stand_in] = spelling
        self._unspaced_lengths = sorted({len(word) for word in spellings if _UNSPACED_RUN.match(word)}, reverse=True)

    def edits(self, text: str, backwards: bool) -> Iterator[Edit]:
        """Yields what turns the names in a text into stand-ins or, `backwards`, the stand-ins into names."""
        if backwards:
            for match in _STAND_IN.finditer(text):
                if original := self._originals.get(match[0].lower()):
                    yield *match.span(), cased_like(match[0], original)
            return
        found = [(match, word) for match in _word().finditer(text) if (word := folded(match[0])) in self._stand_ins]
        accompanied = set()
        for (first, one), (second, other) in itertools.pairwise(found):
            widest = len(" van der ") if first[0].islower() and second[0].islower() else len(", ")
            if second.start() - first.end() <= widest and (one, other) in self._neighbors:
                accompanied |= {first, second}
        for match, word in found:
            if not match[0].islower() or match in accompanied or word in self._in_any_case:
                yield *match.span(), cased_like(match[0], self._stand_ins[word])
        if self._unspaced_lengths:
            yield from self._unspaced_edits(text)

    def _unspaced_edits(self, text: str) -> Iterator[Edit]:
        for run in _UNSPACED_RUN.finditer(text):
            start = run.start()
            while start < run.end():
                words = (text[start : start + length] for length in self._unspaced_lengths)
                if word := next((word for word in words if word in self._stand_ins), ""):
                    yield start, start + len(word), self._stand_ins[word].capitalize()
                start += len(word) or 1


def words_of(name: str) -> list[str]:
    """The words of a name that are replaced: all but initials, and particles such as "van"."""
    name = unicodedata.normalize("NFC", name)
    words = _word().findall(name)
    runs = _UNSPACED_RUN.findall(name)
    if not name.islower():
        words = [word for word in words if not word.islower() or len(word) > _LONGEST_PARTICLE]
    return [word for word in dict.fromkeys([*words, *runs, "".join(runs)]) if len(word) > 1]


@functools.cache
def _word() -> re.Pattern[str]:
    """Letters with their combining marks, which `\\w` lacks."""
    marks = "".join(each for each in map(chr, range(0x300, 0xE00)) if unicodedata.category(each).startswith("M"))
    return re.compile(rf"(?:[^\W\d_{_UNSPACED}]+|[{marks}])+")


@functools.cache
def piece_regex() -> re.Pattern[str]:
    """Matches the words and numbers of a text, and each run of a script without spaces."""
    return re.compile(rf"(?:{_word().pattern}|\d+)+|{_UNSPACED_RUN.pattern}")


@functools.cache
def smallest_piece_regex() -> re.Pattern[str]:
    """As `piece_regex`, but in a script without spaces, a name may start or end at any character."""
    return re.compile(rf"(?:{_word().pattern}|\d+)+|[{_UNSPACED}]")


def folded(word: str) -> str:
    return unicodedata.normalize("NFC", word).casefold()


def _invented(key: bytes, word: str) -> Iterator[str]:
    """Yields a word's possible stand-ins. They get longer, so that even a huge list finds free ones."""
    for attempt in itertools.count():
        alphabets = [_CONSONANTS, _VOWELS] * (3 + attempt // 3) + [_ENDINGS]
        number = keyed_number(key, f"name {attempt} {word}", 1 << 64)
        letters = []
        for alphabet in alphabets:
            number, index = divmod(number, len(alphabet))
            letters.append(alphabet[index])
        yield "".join(letters)


def cased_like(model: str, word: str) -> str:
    if model.isupper() or model.islower():
        return word.upper() if model.isupper() else word.lower()
    return word.capitalize() if word.isupper() or word.islower() else word
