"""The identifiers that are recognized by their form: e-mail addresses, IBANs, and card and telephone numbers."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from stdnum import luhn, numdb
from stdnum.iso7064 import mod_97_10

from framework.data.rendering.pseudonyms.cipher import alphabet_of, cycle


@dataclass(frozen=True)
class Format:
    """One kind of identifier. Its stand-ins are identifiers of that kind too, which is how they are found again."""

    kind: str
    regex: re.Pattern[str]
    kept: re.Pattern[str]
    """The part of an identifier that its stand-in shares."""
    is_valid: Callable[[str], bool | None] = bool
    """Whether a match has the right check digits, or `None` if it is no identifier after all. By default all do."""

    def substitute(self, key: bytes, match: re.Match[str], backwards: bool) -> str | None:
        """Returns the stand-in of a match or, `backwards`, what it stands for."""
        return _substitute(self, key, match[0], backwards)


@functools.lru_cache(maxsize=1 << 16)
def _substitute(form: Format, key: bytes, text: str, backwards: bool) -> str | None:
    if (is_valid := form.is_valid(text)) is None:
        return None
    found = form.kept.search(text)
    kept = range(*found.span()) if found else ()
    alphabets = [each if position in kept else alphabet_of(each) for position, each in enumerate(text)]
    candidates = cycle(key, text, alphabets, backwards)
    return next(each for each in candidates if form.is_valid(each) == is_valid and form.regex.fullmatch(each))


def _is_valid_card(text: str) -> bool | None:
    """A number that fails Luhn's check is a mistyped card if it is grouped like one."""
    passes = luhn.is_valid("".join(filter(str.isdigit, text)))
    return passes or (None if text.isdigit() else False)


def _is_valid_iban(text: str) -> bool | None:
    """One that fails the check modulo 97 is a mistyped IBAN if it is in capitals."""
    compact = "".join(filter(str.isalnum, text))
    passes = mod_97_10.is_valid(compact[4:] + compact[:4])
    return passes or (False if text.isupper() else None)


def _is_valid_phone(text: str) -> bool | None:
    return None if re.fullmatch(r"\+?\d+\.\d+", text) else True  # a decimal fraction


_ACCOUNT_LENGTHS = {
    country: sum(map(int, re.findall(r"\d+", properties["bban"])))
    for _, country, _, properties, _ in numdb.get("iban").prefixes
}
"""How many characters follow the check number in each country, which tells where an IBAN ends."""
_GAP = r" \u00a0\u2009\u202f\u2010-\u2013\-"
_LETTER = r"A-Za-z\u00c0-\u024f\u0370-\u04ff"
_EMAIL = (
    rf"(?<![{_LETTER}0-9])[{_LETTER}0-9][{_LETTER}0-9._%+'-]{{0,63}}"
    rf"@(?:[{_LETTER}0-9-]{{1,63}}\.){{1,8}}[{_LETTER}]{{2,24}}"
)
_IBAN = "|".join(rf"{country}\d\d(?:[{_GAP}]?[A-Z\d]){{{length}}}" for country, length in _ACCOUNT_LENGTHS.items())
_CARD = (
    r"(?<!\+)(?:[3-6]\d|2[2-7])\d\d"
    rf"(?:\d{{10,15}}|(?:[{_GAP}]\d{{4}}){{3}}|[{_GAP}]\d{{6}}[{_GAP}]\d{{4,5}})"
)
_NEXT_DIGIT = rf"(?:[{_GAP}./()]{{0,3}}\d)"
_DATE = r"\d\d(?P<mark>[./-])\d\d?(?P=mark)(?:\d\d){1,2}(?!\d|(?P=mark)\d)"
_PHONE = (
    rf"\+[1-9]{_NEXT_DIGIT}{{7,14}}"
    rf"|(?<!\d[:-])(?!{_DATE})00?[1-9]{_NEXT_DIGIT}{{7,13}}"
    rf"|(?:1[{_GAP}.]\(?)?[1-9]\d\d(?:\)[{_GAP}]?|[{_GAP}.])\d{{3,4}}[{_GAP}.]\d{{4}}"
)


def _alone(pattern: str) -> re.Pattern[str]:
    """Matches only what is no part of a longer word, nor the digits after a decimal point."""
    return re.compile(rf"(?<![A-Za-z\d])(?<!\d\.)(?:{pattern})(?![A-Za-z\d])", re.ASCII)


_FIRST_DIGIT = re.compile(r"\A[+0]*\d")
FORMATS = (
    Format("email", re.compile(_EMAIL), kept=re.compile(r"\.[^.]+\Z")),
    Format("iban", _alone(rf"(?=..\d)(?i:{_IBAN})"), re.compile(r"\A.."), _is_valid_iban),
    Format("card", _alone(_CARD), _FIRST_DIGIT, _is_valid_card),
    Format("phone", _alone(_PHONE), _FIRST_DIGIT, _is_valid_phone),
)
"""In the order in which they claim text, since a part of an IBAN can look like a card or a telephone number."""
