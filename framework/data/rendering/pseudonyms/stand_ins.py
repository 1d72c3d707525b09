"""Invents the stand-ins of the identifiers that a `Detector` finds, and finds them again in answers.

Stored runs depend on the lists here and on `STREETS`, also on their order.
"""

import bisect
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from framework.data.rendering.pseudonyms.cipher import alphabet_of, cycle, keyed_number
from framework.data.rendering.pseudonyms.escapes import decoded, spellings
from framework.data.rendering.pseudonyms.names import Edit, cased_like, folded, piece_regex
from framework.data.rendering.pseudonyms.recognizers import STREETS, as_ip
from framework.data.rendering.pseudonyms.vault import SHORTEST_STAND_IN, Replacement, Vault

# A real name as a stand-in could not be told from a town or a person that an answer really means.
_STARTS = (
    "Ansel Ard Bal Barn Bel Bran Bren Cal Carm Cav Cor Dal Darn Del Dor Drav Eld Elm Fal Farl Fen Gal Garn Gil Grev "
    "Hal Harl Hest Hol Ist Jar Jel Jov Kal Kel Kest Kor Lan Lind Lor Luv Mal Marl Mel Mor Nav Nel Nor Ol Or Pel Pren "
    "Ral Ren Rov Sav Sel Sol Stel Tal Tarn Torv Trev Ul Val Ver Vest Wen Wil Yar Zel"
)
_MIDDLES = "ab ad am an ar av ed em en er ev ib id im in ir iv ob od om on or ov ul um un"
_ENDS = "ani ara berg by dahl den enko esco ford holm ika ley man mont ova quist rick ski son ton vik well wick worth"
_WITHIN_A_NUMBER = re.compile(r"(?<=\d)(?=\.?\d)|(?<=\d\.)(?=\d)")
_UNITS = "Apartment", "Apt", "Suite", "Unit", "Flat"


@dataclass(frozen=True)
class StandIns:
    """Names and addresses are replaced word by word, so that a part of one has the matching part of its stand-in."""

    key: bytes
    vault: Vault

    def edits(self, kind: str, text: str) -> Iterator[Edit]:
        """Yields what replaces each word and number of an identifier."""
        if kind == "ip" and (address := as_ip(text)):
            number = keyed_number(self.key, f"ip {address}", 1 << address.max_prefixlen)
            yield 0, len(text), str(type(address)(number))
            return
        scrambled = self._scrambled(text)
        for piece in piece_regex().finditer(text):
            if kind in ("person", "address"):
                yield *piece.span(), self._for_word(kind, piece[0])
            else:
                yield *piece.span(), scrambled[piece.start() : piece.end()]

    def record(self, kind: str, original: str, stand_in: str) -> str:
        """Returns the stand-in that the vault then has. It gets more digits if it is too short, or is taken."""
        lacking = max(0, SHORTEST_STAND_IN - sum(map(str.isalnum, stand_in)))
        digits = (str(keyed_number(self.key, f"digit {number} {original}", 10)) for number in itertools.count())
        candidates = itertools.accumulate(digits, initial=stand_in)
        return self.vault.assign(kind, original, itertools.islice(candidates, lacking, None))

    def found_in(self, text: str) -> Iterator[tuple[int, int, Replacement]]:
        """Yields the recorded stand-ins, with their ranges in the decoded text. A word may have an ending."""
        offsets = list(itertools.accumulate(map(len, spellings(text)), initial=0))
        covered = 0
        for piece in re.finditer(rf"{piece_regex().pattern}|[^ ]", decoded(text)):
            start = offsets[piece.start()]
            if not covered <= start <= len(text) - SHORTEST_STAND_IN:
                continue
            for each in self.vault.starting_with(text[start : start + SHORTEST_STAND_IN]):
                end = start + len(each.stand_in)
                is_whole = not (_WITHIN_A_NUMBER.match(text, start) or _WITHIN_A_NUMBER.match(text, end))
                if is_whole and text.startswith(each.stand_in, start):
                    yield piece.start(), bisect.bisect_left(offsets, end), each
                    covered = end
                    break

    def _for_word(self, kind: str, word: str) -> str:
        if kind == "address":
            for alike in STREETS, _UNITS:
                if word.capitalize() in alike:
                    shift = 1 + keyed_number(self.key, "streets", len(alike) - 1)
                    return cased_like(word, alike[(alike.index(word.capitalize()) + shift) % len(alike)])
        is_abbreviation = len(word) <= (1 if kind == "person" else 2) and word.lower() != word.upper()
        if is_abbreviation or any(map(str.isdigit, word)):
            return self._scrambled(word)
        name = self.vault.assign(kind, cased_like("Name", word), self._invented(folded(word)))
        for case in str.lower, str.upper:
            self.vault.assign(kind, case(word), [case(name)])
        return cased_like(word, name)

    def _invented(self, word: str) -> Iterator[str]:
        """Yields a word's possible stand-ins. They get longer, so that even a huge dataset finds free ones."""
        for attempt in itertools.count():
            lists = [each.split() for each in (_STARTS, *[_MIDDLES] * (1 + attempt // 3), _ENDS)]
            draws = (keyed_number(self.key, f"word {attempt} {n} {word}", len(each)) for n, each in enumerate(lists))
            yield "".join(each[draw] for each, draw in zip(lists, draws, strict=True))

    def _scrambled(self, text: str) -> str:
        return next(cycle(self.key, text, list(map(alphabet_of, text)), backwards=False))
